"""Decides whether a failed Job restarts or ends its TrainJob, and how long a restart backs off.

A runtime with a `failurePolicy` follows JobSet's rules. Any other follows `shunter/max-restarts`.
"""

import re
import zlib
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from shunter.api.names import Role
from shunter.api.runtime import FailurePolicy, FailureRule
from shunter.api.status import LastFailure, Phase, Reason, TrainJobStatus, timestamp
from shunter.lifecycle.failure import Failure, Fault, classify, failure_message
from shunter.lifecycle.nodes import with_failed_node
from shunter.lifecycle.observed import JobState
from shunter.lifecycle.progress import describe
from shunter.lifecycle.status import Note, changed, noted
from shunter.lifecycle.step_states import StepStates
from shunter.protocol.termination import ErrorKind

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 10, 300
# Lost pods and users' own code report no steps, so running this long also resets the backoff.
_HEALTHY_AFTER = timedelta(minutes=15)


def after_failure(steps: StepStates, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    """Returns the status of a job that fails, restarts, or still waits to learn the cause."""
    rules = _by_failure_policy if steps.plan.max_restarts is None else _by_max_restarts
    return rules(steps, status, now)


def backoff_end(status: TrainJobStatus, now: datetime) -> datetime | None:
    """Returns when the next attempt may start, or None if it may start now."""
    if not (failure := status.last_failure) or failure.in_a_row < 2:
        return None
    seconds = min(_MAX_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2 ** min(failure.in_a_row - 2, 10))
    end = datetime.fromisoformat(failure.time) + timedelta(seconds=seconds)
    return end if now < end else None


def with_backoff(status: TrainJobStatus, until: datetime) -> TrainJobStatus:
    if status.reason == Reason.BACKING_OFF:
        return status
    cause = status.message if status.reason == Reason.RESTARTING else "restarting"
    wait = f"no step has succeeded since the last failure, so not before {timestamp(until)}"
    return noted(status, Phase.RESTARTING, Note(Reason.BACKING_OFF, f"{cause}; {wait}"))


def next_attempt(
    steps: StepStates,
    status: TrainJobStatus,
    counted: int,
    cause: str,
    only: JobState | None = None,
) -> TrainJobStatus:
    """Only raises the attempt number. `StepStates.is_superseded` says which Jobs that replaces."""
    # A step runs again as a whole, or not at all, unless `only` one Job does.
    kept = [name for step in steps.plan.steps if steps.is_done(step) for name in step.job_names]
    others = [job.uid for job in steps.current.values() if only and job is not only]
    status = changed(
        status,
        restarts=steps.attempt + 1,
        counted_restarts=counted,
        finished_jobs=status.finished_jobs if only else kept or None,
        continuing_jobs=sorted(others) or None,
    )
    return noted(status, Phase.RESTARTING, Note(Reason.RESTARTING, f"restarting: {cause}"))


def _by_max_restarts(steps: StepStates, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    last = status.last_failure
    is_recent = last and now - datetime.fromisoformat(last.time) <= _HEALTHY_AFTER
    in_a_row = last.in_a_row if last and is_recent else 0
    failures = (classify(steps, job, in_a_row, now) for job in steps.failed)
    failure = max(failures, key=lambda failure: failure.fault)
    if failure.fault is Fault.UNKNOWN_YET:
        note = Note(Reason.WAITING_FOR_POD, f"{failure.text}; waiting for the other pods to stop")
        return noted(status, describe(steps)[0], note)

    counts, signature = failure.fault is Fault.JOB, _signature(steps, failure, status)
    if counts and (reason := _reason_to_stop(steps, failure, signature, status)):
        return steps.end(status, Phase.FAILED, reason, now)
    stepped = any(pod.report and pod.report.stepped for pod in steps.pods_of(failure.job))
    last = LastFailure(
        time=timestamp(now), in_a_row=0 if stepped else in_a_row + 1, signature=signature
    )
    counted = (status.counted_restarts or 0) + counts
    status = with_failed_node(changed(status, last_failure=last), failure.node)
    return next_attempt(steps, status, counted, failure.text)


def _reason_to_stop(
    steps: StepStates, failure: Failure, signature: str | None, status: TrainJobStatus
) -> Note | None:
    limit, text, job = steps.plan.max_restarts, failure.text, f"Job {failure.job.name}"
    if not limit or _is_permanent(steps, failure):
        return Note(Reason.FAILED_JOBS, f"{text} ({job})")
    if signature and status.last_failure and signature == status.last_failure.signature:
        return Note(Reason.FAILED_JOBS, f"{text} ({job}, twice at the same place)")
    if (status.counted_restarts or 0) >= limit:
        spent = f"after the {limit} restart(s) of shunter/max-restarts"
        return Note(Reason.REACHED_MAX_RESTARTS, f"{text} ({job}, {spent})")
    return None


def _is_permanent(steps: StepStates, failure: Failure) -> bool:
    """Shunter's steps other than the trainer retry by themselves, so their errors are final."""
    if not (cause := failure.cause):
        return False
    is_trainer = steps.by_name[failure.job.step].role is Role.TRAINER
    return cause.kind is ErrorKind.LASTING or (cause.is_handled and not is_trainer)


def _signature(steps: StepStates, failure: Failure, status: TrainJobStatus) -> str | None:
    """Hashes the error and its training step. Returns None if a repeat would prove nothing."""
    cause, step = failure.cause, steps.by_name[failure.job.step]
    if not cause or cause.kind in (ErrorKind.KILLED, ErrorKind.PEER_ERROR):  # may be external
        return None
    if step.role is Role.TRAINER and not steps.plan.has_checkpoints:  # it reports no step
        return None
    # A pod that failed before it reported a step was about to resume from the checkpoint.
    position = status.checkpoint if cause.step is None else cause.step
    words = re.sub(r"0x[0-9a-f]+|\d+", "", cause.error)  # sizes and memory addresses vary
    return f"{zlib.crc32(f'{step.name} {position or 0} {words}'.encode()):08x}"


def _by_failure_policy(steps: StepStates, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    policy = steps.plan.policies.failure_policy
    action, job = _first_matching_rule(policy, steps.failed)
    cause = failure_message(steps, job)
    counted = (status.counted_restarts or 0) + (action in ("RestartJobSet", "RestartJob"))
    if not policy:
        note = Note(Reason.FAILED_JOBS, f"{cause} (Job {job.name})")
    elif action == "FailJobSet":
        note = Note(Reason.FAILED_BY_POLICY, f"{cause} (Job {job.name})")
    elif counted > policy.max_restarts:
        spent = f"Job {job.name}, after {steps.attempt} restart(s)"
        note = Note(Reason.REACHED_MAX_RESTARTS, f"{cause} ({spent})")
    else:
        return next_attempt(steps, status, counted, cause, None if "JobSet" in action else job)
    return steps.end(status, Phase.FAILED, note, now)


def _first_matching_rule(
    policy: FailurePolicy | None, failed: list[JobState]
) -> tuple[str, JobState]:
    """Returns the rule's action and the Job that it matched."""
    for rule in (policy and policy.rules) or []:
        if job := next((job for job in failed if _matches(rule, job)), None):
            return rule.action, job
    return "RestartJobSet", failed[0]


def _matches(rule: FailureRule, job: JobState) -> bool:
    assert job.failure
    patterns, reasons = rule.on_job_failure_message_patterns, rule.on_job_failure_reasons
    return (
        job.step in (rule.target_replicated_jobs or [job.step])
        and (not reasons or job.failure.reason in reasons)
        and (not patterns or any(_search(pattern, job.failure.message) for pattern in patterns))
    )


def _search(pattern: str, text: str) -> bool:
    """Searches with pydantic's linear-time engine, so that no pattern can stall the operator."""
    try:
        TypeAdapter(Annotated[str, Field(pattern=pattern)]).validate_python(text)
    except (SchemaError, ValidationError):
        return False
    return True
