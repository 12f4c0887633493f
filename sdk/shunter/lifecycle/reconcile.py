"""`plan` and `decide` for a TrainJob as the API server stores it, which may not be valid."""

from dataclasses import replace
from datetime import datetime

from shunter.api.annotations import read_annotations, without_faulty
from shunter.api.base import Manifest, check_depth, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import CONTROLLER
from shunter.api.runtime import Runtime
from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.api.trainjob import TrainJob
from shunter.lifecycle.actions import (
    Create,
    Decision,
    Note,
    SetProcessCount,
    changed,
    noted,
)
from shunter.lifecycle.deadline import deadline, expired
from shunter.lifecycle.decide import decide, presentable, refused
from shunter.lifecycle.ending import clean_up
from shunter.lifecycle.groundwork import is_leftover, missing_claim, name_in_use
from shunter.lifecycle.observed import Observed
from shunter.lifecycle.retention import with_retention
from shunter.lifecycle.sidecars import stop_sidecars
from shunter.lifecycle.suspension import follow_suspension, stay_suspended, with_missed_suspension
from shunter.lifecycle.upkeep import upkeep
from shunter.planning.initializer_claim import (
    ExistingClaim,
    MissingClaim,
    candidate_names,
    own_claim_name,
)
from shunter.planning.plan import job_annotations, plan
from shunter.planning.snapshot import read_snapshot, snapshot
from shunter.planning.storage import Storage


def is_ours(body: Manifest) -> bool:
    managed = body.get("spec", {}).get("managedBy", CONTROLLER) == CONTROLLER
    return managed and "deletionTimestamp" not in body["metadata"]


def reconcile(
    body: Manifest, live_runtime: Manifest | None, observed: Observed, now: datetime
) -> Decision:
    """`live_runtime` matters only until the job has its snapshot."""
    uid, status = body["metadata"]["uid"], observed.status
    if not status.ending:
        try:
            check_depth(body.get("spec"), "spec")
            decision = _reconcile(parse(TrainJob, body), live_runtime, observed, now)
        except InvalidInput as error:
            status = presentable(refused(status, error, now), body)
    if status.ending:
        decision = clean_up(uid, status, observed, now)
    actions = [*stop_sidecars(uid, decision.status, observed), *decision.actions]
    decision = with_retention(body, observed, replace(decision, actions=actions))
    return replace(decision, actions=[*decision.actions, *upkeep(body, observed)])


def _reconcile(
    job: TrainJob, live_runtime: Manifest | None, observed: Observed, now: datetime
) -> Decision:
    uid, reference = job.metadata.uid, job.spec.runtime_ref
    if observed.snapshot and observed.snapshot.owner_uid != uid:
        return _wait(job, name_in_use("ConfigMap", observed.snapshot.name), observed, now)
    if observed.snapshot:
        runtime = read_snapshot(observed.snapshot.runtime)
        if runtime.name != reference.name:
            raise InvalidInput("the runtime snapshot", "is of another runtime; create the job anew")
    elif live_runtime:
        check_depth(live_runtime.get("spec"), f'runtime "{reference.name}"')
        runtime = parse(Runtime, live_runtime, f'runtime "{reference.name}"')
    else:
        problem = f'{reference.kind} "{reference.name}" does not exist'
        note = Note(
            Reason.WAITING_FOR_RUNTIME, f"{problem}; create it, or delete the job and name another"
        )
        return _wait(job, note, observed, now)

    faults: list[InvalidInput] = []
    if observed.snapshot:  # a slip in a later `kubectl annotate` must not end the run
        job.metadata.annotations, faults = without_faulty(job.metadata.annotations or {})
    claims = {
        name: ExistingClaim(claim.spec.get("accessModes", []), claim.labels)
        for name in candidate_names(job.name, job_annotations(job, runtime))
        if (claim := observed.claims.get(name))
        # An earlier namesake's claim is about to go, but one that is named or shared is as it is.
        and not (name == own_claim_name(job.name) and is_leftover(claim, uid))
    }
    try:
        planned = plan(job, runtime, claims, Storage(observed.storage_classes, observed.claims))
    except MissingClaim as error:
        return _wait(job, missing_claim(str(error)), observed, now)
    except InvalidInput as error:
        if not observed.snapshot or not observed.status.jobs_status:  # it has never been valid
            raise
        held = stay_suspended(job, error, observed, now)
        return replace(held, status=presentable(held.status, job.manifest()))
    decision = decide(with_missed_suspension(planned, observed), observed, now)
    if decision.status.ending:
        return decision
    if faults := [*faults, *planned.ignored]:
        remark = f" (ignoring {'; and '.join(map(str, faults[:3]))})"
        decision = replace(decision, status=_remarked(decision.status, remark))
    first = [] if observed.snapshot else [Create(snapshot(job, runtime))]
    by_device = job.spec.trainer and job.spec.trainer.num_proc_per_node in ("cpu", "gpu")
    last = [SetProcessCount(planned.processes_per_node)] if by_device else []
    return replace(decision, actions=[*first, *decision.actions, *last])


def _remarked(status: TrainJobStatus, remark: str) -> TrainJobStatus:
    message = (status.message or "").removesuffix(remark)  # a restart carries its message over
    return presentable(changed(status, message=message + remark), None)


def claims_to_read(body: Manifest, live_runtime: Manifest | None) -> set[str]:
    """Those that the choice of a claim depends on. A cache may lag, and the choice is for good."""
    annotations = {
        **(live_runtime["metadata"].get("annotations", {}) if live_runtime else {}),
        **body["metadata"].get("annotations", {}),
    }
    try:
        return set(candidate_names(body["metadata"]["name"], read_annotations(annotations)))
    except InvalidInput:
        return set()


def _wait(job: TrainJob, note: Note, observed: Observed, now: datetime) -> Decision:
    status = follow_suspension(job, observed.status, now)
    if late := expired(job, status, now):
        return clean_up(job.metadata.uid, late, observed, now)
    phase = Phase.SUSPENDED if job.spec.suspend else Phase.PENDING
    return Decision(noted(status, phase, note), wake_at=deadline(job, status))
