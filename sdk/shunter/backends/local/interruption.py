"""The status of a run that has lost its runner, and of one that gets a new one."""

from datetime import UTC, datetime

from shunter.api.base import Manifest
from shunter.api.status import Phase, Reason, TrainJobStatus, timestamp
from shunter.lifecycle.actions import Note, changed, noted, with_condition
from shunter.lifecycle.ending import ended, without_activity
from shunter.lifecycle.retention import holds_work
from shunter.lifecycle.suspension import SUSPENDED
from shunter.protocol.history import stamped
from shunter.protocol.termination import resume_command


def interrupted(status: TrainJobStatus, job: Manifest) -> TrainJobStatus:
    """A suspended run needs no runner, and stays suspended."""
    now = datetime.now(UTC)
    if job["spec"].get("suspend"):
        idle = changed(status, jobs_status=without_activity(status.jobs_status))
        return with_condition(idle, Phase.SUSPENDED, SUSPENDED, now)
    last = f"The last checkpoint is of step {status.checkpoint}. " if status.checkpoint else ""
    message = "stopped before it finished, by a signal or a shutdown. "
    message += f"{last}To go on: {resume_command(job['metadata']['name'], None)}"
    return ended(status, Phase.FAILED, Note(Reason.INTERRUPTED, message), now)


def abandoned(status: TrainJobStatus, job: Manifest, since: datetime) -> TrainJobStatus:
    """The runner was killed, so the checkpoint that the status names may be far from the last."""
    has_stopped = status.phase == Phase.SUSPENDED and job["spec"].get("suspend")
    known = status if has_stopped else changed(status, checkpoint=None)
    return stamped(status, interrupted(known, job), {}, since)


def reopened(status: TrainJobStatus) -> TrainJobStatus:
    """With a whole budget of restarts. One that trained nothing reads its inputs again."""
    now = datetime.now(UTC)
    if status.claim and not holds_work(status):
        status = changed(status, finished_jobs=None)
    fresh = changed(
        noted(status, Phase.RESTARTING, Note(Reason.RESUMED, "resumed")),
        **dict.fromkeys(["conditions", "counted_restarts", "last_failure", "cleanup_time"]),
        restarts=(status.restarts or 0) + 1,
        resume_time=timestamp(now),
    )
    return stamped(status, fresh, {}, now)
