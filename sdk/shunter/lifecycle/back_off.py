"""Restarts back off until a training step succeeds."""

from datetime import datetime, timedelta

from shunter.api.status import Phase, Reason, TrainJobStatus, timestamp
from shunter.lifecycle.actions import Note, noted

_FIRST_PAUSE, _LONGEST_PAUSE = 10, 300
# A pod that vanished says nothing of its steps, and nor does a job's own code.
_PROOF_OF_HEALTH = timedelta(minutes=15)


def failures_in_a_row(status: TrainJobStatus, now: datetime) -> int:
    last = status.last_failure
    is_recent = last and now - datetime.fromisoformat(last.time) <= _PROOF_OF_HEALTH
    return last.in_a_row if last and is_recent else 0


def pause_ends(status: TrainJobStatus, now: datetime) -> datetime | None:
    """None if there is no need to wait."""
    if not (failure := status.last_failure) or failure.in_a_row < 2:
        return None
    pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(failure.in_a_row - 2, 10))
    end = datetime.fromisoformat(failure.time) + timedelta(seconds=pause)
    return end if now < end else None


def backing_off(status: TrainJobStatus, until: datetime) -> TrainJobStatus:
    if status.reason == Reason.BACKING_OFF:
        return status
    cause = status.message if status.reason == Reason.RESTARTING else "restarting"
    wait = f"no step has succeeded since the last failure, so not before {timestamp(until)}"
    return noted(status, Phase.RESTARTING, Note(Reason.BACKING_OFF, f"{cause}; {wait}"))
