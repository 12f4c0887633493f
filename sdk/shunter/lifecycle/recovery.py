"""What a failed Job does to a TrainJob whose runtime has no `failurePolicy`."""

import re
import zlib
from datetime import datetime

from shunter.api.names import Role
from shunter.api.status import LastFailure, Phase, Reason, TrainJobStatus, timestamp
from shunter.lifecycle.actions import Note, changed, noted
from shunter.lifecycle.back_off import failures_in_a_row
from shunter.lifecycle.blame import Blame, Verdict, judge
from shunter.lifecycle.ending import ended
from shunter.lifecycle.failure_policy import restarted
from shunter.lifecycle.step_states import Tally
from shunter.lifecycle.waiting import describe
from shunter.protocol.termination import ErrorKind


def recover(tally: Tally, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    """The status of a job that has failed, is on its next attempt, or waits to hear from a pod."""
    before = failures_in_a_row(status, now)
    verdicts = (judge(tally, job, before, now) for job in tally.failed)
    verdict = max(verdicts, key=lambda verdict: verdict.blame)
    if verdict.blame is Blame.UNKNOWN_YET:
        note = Note(Reason.WAITING_FOR_POD, f"{verdict.text}; waiting for the other pods to stop")
        return noted(status, describe(tally)[0], note)

    counts = verdict.blame is Blame.THE_JOB
    signature = _signature(tally, verdict, status)
    if counts and (reason := _reason_to_stop(tally, verdict, signature, status)):
        ttl = tally.plan.policies.ttl_seconds_after_finished
        return ended(status, Phase.FAILED, reason, now, ttl)
    stepped = any(pod.report and pod.report.stepped for pod in tally.pods_of(verdict.job))
    in_a_row = 0 if stepped else before + 1
    failure = LastFailure(time=timestamp(now), in_a_row=in_a_row, signature=signature)
    counted = (status.counted_restarts or 0) + counts
    return restarted(tally, changed(status, last_failure=failure), counted, verdict.text)


def _reason_to_stop(
    tally: Tally, verdict: Verdict, signature: str | None, status: TrainJobStatus
) -> Note | None:
    assert tally.plan.recovery
    budget, text, job = tally.plan.recovery.max_restarts, verdict.text, f"Job {verdict.job.name}"
    if not budget or _is_lasting(tally, verdict):
        return Note(Reason.FAILED_JOBS, f"{text} ({job})")
    if signature and status.last_failure and signature == status.last_failure.signature:
        return Note(Reason.FAILED_JOBS, f"{text} ({job}, twice at the same place)")
    if (status.counted_restarts or 0) >= budget:
        spent = f"after the {budget} restart(s) of shunter/max-restarts"
        return Note(Reason.REACHED_MAX_RESTARTS, f"{text} ({job}, {spent})")
    return None


def _is_lasting(tally: Tally, verdict: Verdict) -> bool:
    """Shunter's other steps have tried again by themselves before they give up."""
    if not (cause := verdict.cause):
        return False
    is_trainer = tally.steps[verdict.job.step].role is Role.TRAINER
    return cause.trouble is ErrorKind.LASTING or (cause.is_explained and not is_trainer)


def _signature(tally: Tally, verdict: Verdict, status: TrainJobStatus) -> str | None:
    """Equal for the same error at the same place. None if a repeat would prove nothing."""
    cause, step = verdict.cause, tally.steps[verdict.job.step]
    if not cause or cause.trouble in (
        ErrorKind.KILLED,
        ErrorKind.PEER_ERROR,
    ):  # anyone may kill it twice
        return None
    if step.role is Role.TRAINER and not tally.plan.has_checkpoints:  # it names no step
        return None
    # "While starting" is another place once the run has got further.
    place = cause.activity if re.search(r"\d", cause.activity) else status.checkpoint
    words = re.sub(r"0x[0-9a-f]+|\d+", "", cause.error)  # sizes and addresses vary
    return f"{zlib.crc32(f'{step.name} {place} {words}'.encode()):08x}"
