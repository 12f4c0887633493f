"""The claims and the Service, which must be there before any Job."""

from collections.abc import Iterator
from typing import Any

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM
from shunter.api.base import Manifest
from shunter.api.core import amount
from shunter.api.errors import InvalidInput
from shunter.api.status import Reason
from shunter.lifecycle.actions import Create, Note
from shunter.lifecycle.observed import Child, ClaimState, Observed
from shunter.planning.plan import Plan


def is_leftover(child: Child, uid: str) -> bool:
    """Whether it belongs to an earlier job of the same name, or is on its way out."""
    return child.terminating or (
        child.owner_kind in ("TrainJob", "JobSet") and child.owner_uid != uid
    )


def name_in_use(kind: str, name: str) -> Note:
    problem = f'{kind} "{name}" belongs to another job or is being deleted'
    return Note(Reason.WAITING_FOR_NAME, f"{problem}; this job goes on once it is gone")


def missing_claim(name: str) -> Note:
    problem = f'claim "{name}" does not exist'
    return Note(Reason.WAITING_FOR_CLAIM, f"{problem}; create it and the job goes on")


def lost_claim(plan: Plan, observed: Observed) -> Note | None:
    """A PVC was deleted under the job. Another of that name would not hold its files."""
    choice, finished = observed.status.claim, observed.status.finished_jobs
    own = {choice.name: choice.uid} if choice and (choice.uid or finished) else {}
    others = sorted(_still_mounted(plan, observed)) if finished else []
    created = {claim["metadata"]["name"] for claim in plan.claims}
    for name in [*own, *others]:
        claim = observed.claims.get(name)
        if claim and own.get(name) in (None, claim.uid):
            if not claim.terminating:
                continue
            problem = (
                "and goes when this job's pods do. To save its files, first set its "
                "PersistentVolume's persistentVolumeReclaimPolicy to Retain"
            )
        elif name in own or name in created:
            problem = "with all that the job had written there"
        else:
            continue
        mirror = (plan.job.metadata.annotations or {}).get(CHECKPOINTS_TO)
        fix = "Create the job anew" + (f", with {RESUME_FROM}: {mirror}" if mirror else "")
        return Note(Reason.CLAIM_LOST, f'PVC "{name}" was deleted while in use, {problem}. {fix}')
    return None


def _still_mounted(plan: Plan, observed: Observed) -> set[str]:
    """The PVCs of the steps that have not finished."""
    finished = set(observed.status.finished_jobs or [])
    steps = (step for step in plan.steps if not finished.issuperset(step.job_names))
    return {
        volume["persistentVolumeClaim"]["claimName"]
        for step in steps
        for volume in step.jobs[0]["spec"]["template"]["spec"].get("volumes", [])
        if "persistentVolumeClaim" in volume
    }


def lay_groundwork(plan: Plan, observed: Observed) -> Iterator[Create | Note]:
    """What to create, and what to wait for."""
    uid = plan.job.metadata.uid
    planned = {claim["metadata"]["name"]: claim for claim in plan.claims}
    started = observed.status.finished_jobs or observed.jobs  # a claim may be resized from then on
    for name in sorted(_still_mounted(plan, observed)):
        claim = observed.claims.get(name)
        if claim is None:
            yield Create(planned[name]) if name in planned else missing_claim(name)
        elif observed.status.claim and observed.status.claim.uid == claim.uid:
            continue  # `lost_claim` watches over it
        elif claim.terminating or (name in planned and is_leftover(claim, uid)):
            yield name_in_use("claim", name)
        elif name in planned and not claim.belongs_to(uid) and not started:
            _check_reusable(claim, planned[name])
    if plan.service:
        name = plan.service["metadata"]["name"]
        service = observed.services.get(name)
        if service is None:
            yield Create(plan.service)
        # Jobs that share a subdomain share its Service.
        elif service.terminating or (name == plan.job.name and is_leftover(service, uid)):
            yield name_in_use("Service", name)


def _check_reusable(claim: ClaimState, planned: Manifest) -> None:
    field = f'claim "{claim.name}"'
    if "ownerReferences" in planned["metadata"]:
        fix = "delete it, rename the job, or set retentionPolicy.whenDeleted: Retain to reuse it"
        raise InvalidInput(field, f"exists already; {fix}")
    # The server fills in fields such as volumeName, so only those asked for are compared.
    for key, wanted in planned["spec"].items():
        if _comparable(key, wanted) != _comparable(key, claim.spec.get(key)):
            raise InvalidInput(field, f"exists with another {key}; delete it or rename the job")


def _comparable(key: str, value: Any) -> Any:
    return (
        amount((value or {}).get("requests", {}).get("storage", 0)) if key == "resources" else value
    )
