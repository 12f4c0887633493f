"""MPI's workers, which serve the trainer and so have no success of their own."""

from dataclasses import replace

from shunter.lifecycle.observed import JobFailure, JobState, Observed
from shunter.planning.plan import Plan

_EXITED = JobFailure(reason="BackoffLimitExceeded", message="its workers exited")


def without_complete_workers(plan: Plan, observed: Observed) -> Observed:
    """Their Job completes if it has no pods, or if they are evicted, as sshd then exits with 0."""
    if not (steps := {step.name for step in plan.steps if step.serves_trainer}):
        return observed

    def seen(job: JobState) -> JobState:
        if not job.complete or job.step not in steps:
            return job
        has_failed = job.size and not job.suspended
        return replace(job, complete=False, failure=_EXITED if has_failed else None)

    return replace(observed, jobs={name: seen(job) for name, job in observed.jobs.items()})
