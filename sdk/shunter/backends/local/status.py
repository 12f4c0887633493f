"""Reads a local run as a TrainJob and a plan, even if it is damaged or has lost its runner."""

import contextlib
import re
from datetime import UTC, datetime

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import API_VERSION, INITIALIZER_VOLUME
from shunter.api.runtime import Runtime
from shunter.api.status import Contents, Phase, PvcChoice, Reason, TrainJobStatus, timestamp
from shunter.api.trainjob import RuntimeRef, TrainJob
from shunter.backends.base import StoredJob
from shunter.backends.local.run_directory import RunDirectory
from shunter.backends.state_files import Damaged, read_stored
from shunter.lifecycle.retention import holds_work
from shunter.lifecycle.status import Note, changed, ended, noted, with_condition, without_activity
from shunter.lifecycle.suspension import SUSPENDED
from shunter.planning.plan import Plan, plan, preview
from shunter.protocol.history import with_step_times
from shunter.protocol.termination import resume_command

_PARSE_ERRORS = (Damaged, InvalidInput, LookupError, TypeError, ValueError)


def plan_of_run(request: Manifest) -> Plan:
    job, runtime = parse(TrainJob, request["job"]), parse(Runtime, request["runtime"])
    if "claim" not in request:
        return preview(job, runtime, accepted=True)
    status = TrainJobStatus(claim=parse(PvcChoice, request["claim"]))
    return plan(job.model_copy(update={"status": status}), runtime, accepted=True)


def stored_job(run: RunDirectory) -> StoredJob | None:
    """Return the run's job, or None if the run is being created or deleted."""
    alive = run.has_runner()  # check first: a runner that exits meanwhile has written its state
    body: Manifest | None = None
    try:
        if not (request := read_stored(run.request)):
            return None
        body = _checked(request["job"])
        status = parse(TrainJobStatus, read_stored(run.state).get("status", {}))
        if not alive and not status.claim and any(run.path.glob("volumes/*/*")):
            raise Damaged(f"{run.state} is missing or incomplete")
    except _PARSE_ERRORS as fault:
        file = run.state if body else run.request
        problem = str(fault) if isinstance(fault, Damaged) else f"{file} is damaged"
        body, status = body or _placeholder(run), _damaged(run, problem, alive)
    if not alive and not status.ending:
        status = abandoned(status, body, run.last_write())
    return StoredJob(body | {"status": status.manifest()})


def _checked(body: Manifest) -> Manifest:
    parse(RuntimeRef, body["spec"]["runtimeRef"])
    metadata = body["metadata"]
    datetime.fromisoformat(metadata["creationTimestamp"])
    if not all(re.fullmatch(r"[\w-]+", metadata[key]) for key in ("name", "uid")):
        raise ValueError("the job's name and UID must be usable as a directory name")
    return body


def _placeholder(run: RunDirectory) -> Manifest:
    name, found = run.path.name.partition("@")[0], run.path.stat()
    created = timestamp(datetime.fromtimestamp(found.st_mtime, UTC))
    uid = run.path.name.partition("@")[2] or f"{found.st_ino:08x}"
    metadata = {"name": name, "namespace": "default", "uid": uid, "creationTimestamp": created}
    spec = {"runtimeRef": {"name": "unknown"}}
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": metadata, "spec": spec}


def _damaged(run: RunDirectory, problem: str, alive: bool) -> TrainJobStatus:
    """Return a damaged run's status. Its volume counts as holding the only copy of its work."""
    own = next(run.own_volume(INITIALIZER_VOLUME).parent.glob(f"{INITIALIZER_VOLUME}-*"), None)
    pvc, work = own and PvcChoice(name=own.name, created=True), Contents.FILES
    with contextlib.suppress(*_PARSE_ERRORS):
        planned = plan_of_run(read_stored(run.request))
        pvc, work = planned.claim, Contents.CHECKPOINTS if planned.has_checkpoints else work
    status = TrainJobStatus(claim=pvc and pvc.model_copy(update={"contents": work.value}))
    if alive:
        return noted(status, Phase.RUNNING, Note(Reason.DAMAGED, f"{problem}; the run continues"))
    note = Note(Reason.DAMAGED, f"{problem}; its volume is unchanged")
    return ended(status, Phase.FAILED, note, run.last_write())


def interrupted(status: TrainJobStatus, job: Manifest) -> TrainJobStatus:
    """Return the status of a run whose runner was stopped. A suspended run stays suspended."""
    now = datetime.now(UTC)
    if job["spec"].get("suspend"):
        idle = changed(status, jobs_status=without_activity(status.jobs_status))
        return with_condition(idle, Phase.SUSPENDED, SUSPENDED, now)
    last = f"The last checkpoint is of step {status.checkpoint}. " if status.checkpoint else ""
    message = "stopped before it finished, by a signal or a shutdown. "
    message += f"{last}To resume: {resume_command(job['metadata']['name'], None)}"
    return ended(status, Phase.FAILED, Note(Reason.INTERRUPTED, message), now)


def abandoned(status: TrainJobStatus, job: Manifest, since: datetime) -> TrainJobStatus:
    """Return the status of a run whose runner was killed. Its recorded checkpoint may be stale."""
    has_stopped = status.phase == Phase.SUSPENDED and job["spec"].get("suspend")
    known = status if has_stopped else changed(status, checkpoint=None)
    return with_step_times(status, interrupted(known, job), {}, since)


def reopened(status: TrainJobStatus) -> TrainJobStatus:
    """Return a failed run's status for a new start, with its restart count reset.

    A run that trained nothing fetches and prepares its inputs again.
    """
    now = datetime.now(UTC)
    if status.claim and not holds_work(status):
        status = changed(status, finished_jobs=None)
    fresh = changed(
        noted(status, Phase.RESTARTING, Note(Reason.RESUMED, "resumed")),
        **dict.fromkeys(["conditions", "counted_restarts", "last_failure", "cleanup_time"]),
        restarts=(status.restarts or 0) + 1,
        resume_time=timestamp(now),
    )
    return with_step_times(status, fresh, {}, now)
