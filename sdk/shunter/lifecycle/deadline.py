"""`activeDeadlineSeconds`. The clock stops under suspension and starts again from zero."""

from datetime import datetime, timedelta

from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.api.trainjob import TrainJob
from shunter.lifecycle.actions import Note
from shunter.lifecycle.ending import ended

_LONGEST = 100 * 365 * 86_400  # an int64 of seconds overflows a date


def deadline(job: TrainJob, status: TrainJobStatus) -> datetime | None:
    seconds, start = job.spec.active_deadline_seconds, job.metadata.creation_timestamp
    if not seconds or not start or job.spec.suspend:
        return None
    started = datetime.fromisoformat(status.resume_time or start)
    return started + timedelta(seconds=min(seconds, _LONGEST))


def expired(job: TrainJob, status: TrainJobStatus, now: datetime) -> TrainJobStatus | None:
    if not (due := deadline(job, status)) or now < due:
        return None
    message = f"ran past activeDeadlineSeconds ({job.spec.active_deadline_seconds}); raise it"
    if status.message:
        message += f". Its last state: {status.message}"
    return ended(status, Phase.FAILED, Note(Reason.DEADLINE_EXCEEDED, message), now, ttl=0)
