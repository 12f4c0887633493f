"""The deletion guard: applies the retention rule when a client deletes or replaces a job."""

import contextlib
from dataclasses import replace

from shunter.api.annotations import EXPORT_REPLACE, EXPORT_TO
from shunter.api.base import parse
from shunter.api.errors import InvalidInput
from shunter.api.names import Role
from shunter.api.status import Phase
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Backend, BackendError, NotFound, Refused, StoredJob, Submission
from shunter.backends.delivery import holds_results
from shunter.backends.local.backend import LocalBackend
from shunter.lifecycle.observed import ClaimState
from shunter.lifecycle.retention import exported_to, holds_work, is_pinned, keep_setting
from shunter.planning.plan import Plan, helper_plan
from shunter.protocol.export import VERIFY_COMMAND


def only_copy(backend: Backend, job: StoredJob) -> str | None:
    """Where the job's results or checkpoints are, if deleting its PVC would destroy the last."""
    claim = backend.claim_of(job)
    if not claim or not (job.is_deleted or _is_undelivered(backend, job, claim)):
        return None
    return (backend.results(job) or "").removesuffix("/output").removesuffix(", under output")


def delete_job(backend: Backend, job: StoredJob, discard: bool | None = None) -> bool:
    """Returns whether its PVC stays. Unless `discard` says, the retention rule decides."""
    if job.is_deleted:
        if discard:
            backend.remove_kept(job)
        return not discard
    status, claim = job.status, backend.claim_of(job)
    if not claim:
        keep = not status.ending and not discard  # the operator may be about to make one
    elif is_pinned(job.body, status, claim):
        keep = True
    elif discard is None and keep_setting(job.body, status) is None:
        keep = _is_undelivered(backend, job, claim)
    else:
        keep = discard is False
    return backend.delete(job, keep=keep)


def replace_job(backend: Backend, submission: Submission) -> StoredJob | None:
    """Submits a job in place of any of its name. Returns the earlier one, if its PVC stays."""
    try:
        earlier = backend.job(submission.job.name)
    except NotFound:
        backend.submit(submission)
        return None
    accepted = backend.check(submission)
    metadata = submission.job.metadata
    uri = (accepted.metadata.annotations or {}).get(EXPORT_TO)
    if uri and uri == exported_to(earlier.body, earlier.status):
        annotations = {EXPORT_REPLACE: "true"} | (metadata.annotations or {})
        metadata = metadata.model_copy(update={"annotations": annotations})
    is_kept = delete_job(backend, earlier)
    job = submission.job.model_copy(update={"metadata": metadata})
    backend.submit(replace(submission, job=job))
    return earlier if is_kept else None


def find_job(backend: Backend, name: str) -> StoredJob:
    """The job of that name, or else a deleted one whose PVC was kept. `NAME@UID` picks one."""
    try:
        return backend.job(name)
    except NotFound:
        bare, _, uid = name.partition("@")
        found = [j for j in backend.deleted_jobs() if j.name == bare and j.uid.startswith(uid)]
        if not found:
            raise
    if len(found) > 1:
        choices = ", ".join(job.reference for job in found)
        raise Refused("", f'several deleted jobs are named "{bare}"; use one of: {choices}')
    return found[0]


def plan_of(backend: Backend, job: StoredJob) -> Plan | None:
    """The plan for a helper pod of this job. None if it has no runtime or cannot be planned."""
    with contextlib.suppress(InvalidInput):
        if runtime := backend.runtime_of(job):
            return helper_plan(parse(TrainJob, job.body), runtime)
    return None


def has_trained(job: StoredJob, planned: Plan | None) -> bool:
    trainer = planned.step(Role.TRAINER) if planned else None
    name = trainer.name if trainer else Role.TRAINER.container
    steps = job.status.jobs_status or []
    return job.phase == Phase.COMPLETE or any(s.name == name and s.succeeded for s in steps)


def _exporting_to(job: StoredJob, uri: str) -> StoredJob:
    """The job, as if it had been submitted with that `shunter/export-to`."""
    metadata = job.body["metadata"]
    annotations = metadata.get("annotations", {}) | {EXPORT_TO: uri}
    return StoredJob(job.body | {"metadata": metadata | {"annotations": annotations}})


def _is_undelivered(backend: Backend, job: StoredJob, claim: ClaimState) -> bool:
    """Unlike the operator, a client can see whether a copy is still there."""
    status = job.status
    if is_pinned(job.body, status, claim) or not holds_work(status):
        return False
    if isinstance(backend, LocalBackend):
        copy = backend.noted_copy(job) if job.phase == Phase.COMPLETE else None
        if backend.wrote_nothing(job):
            return False
        if backend.wrote_outside_output(job):
            return True
        if copy and holds_results(copy, job.uid):
            return False
    uri = exported_to(job.body, status)
    return not (uri and _holds_export(backend, _exporting_to(job, uri)))


def _holds_export(backend: Backend, job: StoredJob) -> bool:
    planned = plan_of(backend, job)
    if not planned or not (exporter := planned.step(Role.EXPORTER)):
        return False
    exporter.main.update(command=list(VERIFY_COMMAND), args=[])
    try:
        list(backend.run_again(job, exporter))
    except BackendError:
        return False
    return True
