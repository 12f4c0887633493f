"""Whether a job has results, and whether they exist anywhere else."""

import contextlib
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.api.model import parse
from shunter.api.names import Role
from shunter.api.status import Phase
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Backend, StoredJob
from shunter.backends.delivery import holds_results
from shunter.backends.local.backend import LocalBackend
from shunter.planning.plan import Plan, plan


def only_copy(backend: Backend, job: StoredJob) -> str | None:
    """Where the results are, if deleting the job would destroy the last of them."""
    status = job.status
    if not status.claim or not status.claim.created:
        return None
    planned = plan_of(backend, job)
    if not has_trained(job, planned) or (job.phase == Phase.COMPLETE and status.export_to):
        return None
    if planned and "ownerReferences" not in planned.claims[0]["metadata"]:
        return None  # the claim is kept
    results = backend.results(job)
    if isinstance(backend, LocalBackend):
        copy, uid = backend.noted_copy(job.name), job.body["metadata"]["uid"]
        if (copy and holds_results(copy, uid)) or not Path(str(results)).exists():
            return None
    return results


def plan_of(backend: Backend, job: StoredJob) -> Plan | None:
    with contextlib.suppress(InvalidInput):
        if runtime := backend.runtime_of(job):
            return plan(parse(TrainJob, job.body), runtime)
    return None


def has_trained(job: StoredJob, planned: Plan | None) -> bool:
    trainer = planned.step(Role.TRAINER) if planned else None
    name = trainer.name if trainer else Role.TRAINER.container
    steps = job.status.jobs_status or []
    return job.phase == Phase.COMPLETE or any(s.name == name and s.succeeded for s in steps)
