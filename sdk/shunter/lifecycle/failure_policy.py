"""What a failed Job does to its TrainJob, by JobSet's rules."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from shunter.api.runtime import FailurePolicy, FailureRule
from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.lifecycle.actions import Note, changed, noted
from shunter.lifecycle.ending import ended
from shunter.lifecycle.failure import job_error
from shunter.lifecycle.observed import JobState
from shunter.lifecycle.step_states import Tally


def after_failure(tally: Tally, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    """The status of a job that has failed, or that is on its next attempt."""
    policy = tally.plan.policies.failure_policy
    action, job = _verdict(policy, tally.failed)
    cause = why_it_failed(tally, job, status)
    counted = (status.counted_restarts or 0) + (action == "RestartJobSet")
    if not policy:
        note = Note(Reason.FAILED_JOBS, f"{cause} (Job {job.name})")
    elif action == "FailJobSet":
        note = Note(Reason.FAILED_BY_POLICY, f"{cause} (Job {job.name})")
    elif counted > policy.max_restarts:
        spent = f"Job {job.name}, after {tally.attempt} restart(s)"
        note = Note(Reason.REACHED_MAX_RESTARTS, f"{cause} ({spent})")
    else:
        return restarted(tally, status, counted, cause)
    return ended(status, Phase.FAILED, note, now, tally.plan.policies.ttl_seconds_after_finished)


def restarted(tally: Tally, status: TrainJobStatus, counted: int, cause: str) -> TrainJobStatus:
    # A step runs again as a whole, or not at all.
    kept = [name for step in tally.plan.steps if tally.is_done(step) for name in step.job_names]
    status = changed(
        status, restarts=tally.attempt + 1, counted_restarts=counted, finished_jobs=kept or None
    )
    return noted(status, Phase.RESTARTING, Note(Reason.RESTARTING, f"restarting: {cause}"))


def why_it_failed(tally: Tally, job: JobState, status: TrainJobStatus) -> str:
    assert job.failure
    if job.failure.reason != "DeadlineExceeded":
        if error := job_error(job, tally.pods_of(job)):
            return error
        # With restartPolicy OnFailure, Kubernetes deletes the pod as it gives up.
        if status.reason == Reason.CONTAINER_RESTARTING and status.message:
            return status.message
    gone = (
        "; its pod was deleted or evicted" if job.failure.reason == "BackoffLimitExceeded" else ""
    )
    return f"{job.step} failed: {job.failure.message or job.failure.reason}{gone}"


def _verdict(policy: FailurePolicy | None, failed: list[JobState]) -> tuple[str, JobState]:
    for rule in (policy and policy.rules) or []:
        if job := next((job for job in failed if _matches(rule, job)), None):
            return rule.action, job
    return "RestartJobSet", failed[0]


def _matches(rule: FailureRule, job: JobState) -> bool:
    assert job.failure
    patterns, message = rule.on_job_failure_message_patterns, job.failure.message
    reasons = rule.on_job_failure_reasons
    return (
        job.step in (rule.target_replicated_jobs or [job.step])
        and (not reasons or job.failure.reason in reasons)
        and (not patterns or any(_search(pattern, message) for pattern in patterns))
    )


def _search(pattern: str, text: str) -> bool:
    """pydantic's engine, like RE2, takes linear time: no pattern can hold up the operator."""
    try:
        TypeAdapter(Annotated[str, Field(pattern=pattern)]).validate_python(text)
    except (SchemaError, ValidationError):
        return False
    return True
