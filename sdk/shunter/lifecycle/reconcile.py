"""`reconcile`: runs `plan` and `decide` on a TrainJob from the API server, which may be invalid."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from shunter.api.annotations import read_annotations, without_invalid
from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.limits import check_depth
from shunter.api.names import CONTROLLER
from shunter.api.runtime import Runtime
from shunter.api.status import Reason
from shunter.api.trainjob import TrainJob
from shunter.lifecycle.actions import (
    Create,
    Decision,
    SetProcessCount,
    clean_up,
    missing_pvc,
    name_in_use,
)
from shunter.lifecycle.decide import decide
from shunter.lifecycle.observed import Observed, PvcState
from shunter.lifecycle.retention import with_retention
from shunter.lifecycle.sidecars import stop_sidecars
from shunter.lifecycle.status import Note, changed, invalid, redacted
from shunter.lifecycle.suspension import stay_suspended, wait_unplanned, with_missed_suspension
from shunter.lifecycle.workers import without_complete_workers
from shunter.planning.plan import job_annotations, plan
from shunter.planning.pvcs import ClusterStorage, MissingPvc, candidate_names, own_pvc_name
from shunter.planning.snapshot import read_snapshot, snapshot


def is_ours(body: Manifest) -> bool:
    """Whether Shunter manages this TrainJob, and it is not being deleted."""
    managed = body.get("spec", {}).get("managedBy", CONTROLLER) == CONTROLLER
    return managed and "deletionTimestamp" not in body["metadata"]


def reconcile(
    body: Manifest, live_runtime: Manifest | None, observed: Observed, now: datetime
) -> Decision:
    """Returns the next status and actions. `live_runtime` counts only until there is a snapshot."""
    uid, status = body["metadata"]["uid"], observed.status
    if not status.ending:
        try:
            check_depth(body.get("spec"), "spec")
            job = parse(TrainJob, body | {"status": status})
            decision = _reconcile(job, live_runtime, observed, now)
        except InvalidInput as error:
            status = redacted(invalid(status, error, now), body)
    if status.ending:
        decision = clean_up(uid, status, observed, now)
    actions = [*stop_sidecars(uid, decision.status, observed), *decision.actions]
    decision = with_retention(body, observed, replace(decision, actions=actions))
    return replace(decision, actions=[*decision.actions, *_fix_process_count(body, observed)])


def pvcs_to_read(body: Manifest, live_runtime: Manifest | None) -> set[str]:
    """Returns the PVCs that the job chooses among. The choice is final, so read them afresh."""
    annotations = {
        **(live_runtime["metadata"].get("annotations", {}) if live_runtime else {}),
        **body["metadata"].get("annotations", {}),
    }
    try:
        return set(candidate_names(body["metadata"]["name"], read_annotations(annotations)))
    except InvalidInput:
        return set()


def _reconcile(
    job: TrainJob, live_runtime: Manifest | None, observed: Observed, now: datetime
) -> Decision:
    runtime = _runtime(job, live_runtime, observed)
    if isinstance(runtime, Note):
        return wait_unplanned(job, runtime, observed, now)
    ignored: list[InvalidInput] = []
    if observed.snapshot:  # a typo in a later `kubectl annotate` must not end the run
        job.metadata.annotations, ignored = without_invalid(job.metadata.annotations or {})
    # Looking up a PVC that is not watched costs a request, so stop once the choice is made.
    candidates = {} if observed.status.claim else _candidate_pvcs(job, runtime, observed)
    storage = ClusterStorage(observed.storage_classes, observed.claims)
    try:
        planned = plan(job, runtime, candidates, storage)
    except MissingPvc as error:
        return wait_unplanned(job, missing_pvc(str(error)), observed, now)
    except InvalidInput as error:
        if not observed.snapshot or not observed.status.jobs_status:  # it has never been valid
            raise
        return stay_suspended(job, error, observed, now)
    observed = without_complete_workers(planned, observed)
    decision = decide(with_missed_suspension(planned, observed), observed, now)
    if (status := decision.status).ending:
        return decision
    if ignored := [*ignored, *planned.ignored]:
        remark = f" (ignoring {'; and '.join(map(str, ignored[:3]))})"
        message = (status.message or "").removesuffix(remark)  # a restart keeps its message
        status = redacted(changed(status, message=message + remark))
    first = [] if observed.snapshot else [Create(snapshot(job, runtime))]
    by_device = job.spec.trainer and job.spec.trainer.num_proc_per_node in ("cpu", "gpu")
    last = [SetProcessCount(planned.processes_per_node)] if by_device else []
    return Decision(status, [*first, *decision.actions, *last], decision.wake_at)


def _runtime(job: TrainJob, live: Manifest | None, observed: Observed) -> Runtime | Note:
    """Returns the job's runtime, or what the job must wait for to get it."""
    reference = job.spec.runtime_ref
    if observed.snapshot:
        if observed.snapshot.owner_uid != job.metadata.uid:
            return name_in_use("ConfigMap", observed.snapshot.name)
        runtime = read_snapshot(observed.snapshot.runtime)
        if runtime.name != reference.name:
            raise InvalidInput("the runtime snapshot", "is of another runtime; recreate the job")
        return runtime
    if live:
        check_depth(live.get("spec"), field := f'runtime "{reference.name}"')
        return parse(Runtime, live, field)
    fix = "create it, or delete the job and name another"
    problem = f'{reference.kind} "{reference.name}" does not exist'
    return Note(Reason.WAITING_FOR_RUNTIME, f"{problem}; {fix}")


def _candidate_pvcs(job: TrainJob, runtime: Runtime, observed: Observed) -> dict[str, PvcState]:
    return {
        name: pvc
        for name in candidate_names(job.name, job_annotations(job, runtime))
        if (pvc := observed.claims.get(name))
        # The PVC of an earlier job with this name is about to be deleted.
        and not (name == own_pvc_name(job.name) and pvc.is_leftover(job.metadata.uid))
    }


def _fix_process_count(body: Manifest, observed: Observed) -> Iterator[SetProcessCount]:
    """Replaces a string `numProcPerNode`, with which Kubeflow's SDK cannot list the namespace.

    "cpu" and "gpu" need the plan, so `_reconcile` converts those until the job ends.
    """
    written = body["spec"].get("trainer", {}).get("numProcPerNode")
    if isinstance(written, str) and written.isdecimal():
        yield SetProcessCount(int(written))
    elif written == "auto" or (isinstance(written, str) and observed.status.ending):
        yield SetProcessCount(None)
