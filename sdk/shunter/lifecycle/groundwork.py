"""The claims and the Service, which must be there before any Job."""

from collections.abc import Iterator
from typing import Any

from shunter.api.errors import InvalidInput
from shunter.api.model import Manifest
from shunter.api.quantity import amount
from shunter.api.status import Reason
from shunter.lifecycle.decision import Create, Note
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


def lay_groundwork(plan: Plan, observed: Observed) -> Iterator[Create | Note]:
    """What to create, and what to wait for."""
    uid = plan.job.metadata.uid
    planned = {claim["metadata"]["name"]: claim for claim in plan.claims}
    started = observed.status.finished_jobs or observed.jobs  # a claim may be resized from then on
    for name in sorted(plan.mounted_claims | planned.keys()):
        claim = observed.claims.get(name)
        if claim is None:
            yield Create(planned[name]) if name in planned else missing_claim(name)
        elif claim.terminating or (name in planned and is_leftover(claim, uid)):
            yield name_in_use("claim", name)
        elif name in planned and claim.owner_uid != uid and not started:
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
