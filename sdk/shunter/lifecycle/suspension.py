"""`spec.suspend`, and `activeDeadlineSeconds`, whose clock restarts from zero on each resume."""

from dataclasses import replace
from datetime import datetime, timedelta

from shunter.api.errors import InvalidInput
from shunter.api.status import Phase, Reason, TrainJobStatus, timestamp
from shunter.api.trainjob import TrainJob
from shunter.lifecycle.actions import Decision, SuspendJob, clean_up
from shunter.lifecycle.observed import Observed
from shunter.lifecycle.status import Note, changed, ended, noted, redacted, with_condition
from shunter.planning.plan import Plan

SUSPENDED = Note(Reason.SUSPENDED, "suspended until spec.suspend is false")
_MAX_DEADLINE_SECONDS = 100 * 365 * 86_400  # an int64 of seconds overflows a datetime


def follow_suspension(job: TrainJob, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    """Sets or clears the Suspended condition, and records a resume."""
    if job.spec.suspend:
        return with_condition(status, Phase.SUSPENDED, SUSPENDED, now)
    if status.condition(Phase.SUSPENDED):
        resumes = (status.resumes or 0) + 1
        return changed(status, conditions=None, resume_time=timestamp(now), resumes=resumes)
    return changed(status, conditions=None)


def suspend_running(job: TrainJob, observed: Observed) -> list[SuspendJob]:
    return [SuspendJob(each.name, each.uid) for each in observed.running_jobs(job.metadata.uid)]


def with_missed_suspension(plan: Plan, observed: Observed) -> Plan:
    """Suspends the plan if the job was suspended, resized and resumed between two passes."""
    sizes = {step.name: step.jobs[0]["spec"]["parallelism"] for step in plan.steps}
    running = observed.running_jobs(plan.job.metadata.uid)
    running = [job for job in running if job.is_of_current_attempt(observed.status)]
    if all(job.size in (None, sizes.get(job.step, job.size)) for job in running):
        return plan
    spec = plan.job.spec.model_copy(update={"suspend": True})
    steps = [
        replace(step, jobs=[job | {"spec": job["spec"] | {"suspend": True}} for job in step.jobs])
        for step in plan.steps
    ]
    return replace(plan, job=plan.job.model_copy(update={"spec": spec}), steps=steps)


def stay_suspended(
    job: TrainJob, error: InvalidInput, observed: Observed, now: datetime
) -> Decision:
    """Suspends a started job that an edit made invalid, so that the edit does not end the run."""
    fix = "" if job.spec.suspend else ", with spec.suspend true"
    note = Note(Reason.INVALID, f"{error}. The job stays suspended until that is fixed{fix}")
    # Kueue releases the quota once nothing is active.
    busy = {each.step for each in observed.running_jobs(job.metadata.uid)}
    busy |= {pod.step for pod in observed.pods if not pod.finished}
    steps = [
        step if step.name in busy else step.model_copy(update={"active": 0, "ready": 0})
        for step in observed.status.jobs_status or []
    ]
    status = with_condition(changed(observed.status, jobs_status=steps), Phase.SUSPENDED, note, now)
    return Decision(redacted(status, job.manifest()), suspend_running(job, observed))


def wait_unplanned(job: TrainJob, note: Note, observed: Observed, now: datetime) -> Decision:
    """Holds a job that cannot be planned yet. Its suspension and its deadline still apply."""
    status = follow_suspension(job, observed.status, now)
    if late := expired(job, status, now):
        return clean_up(job.metadata.uid, late, observed, now)
    phase = Phase.SUSPENDED if job.spec.suspend else Phase.PENDING
    return Decision(noted(status, phase, note), wake_at=deadline(job, status))


def deadline(job: TrainJob, status: TrainJobStatus) -> datetime | None:
    seconds, start = job.spec.active_deadline_seconds, job.metadata.creation_timestamp
    if not seconds or not start or job.spec.suspend:
        return None
    started = datetime.fromisoformat(status.resume_time or start)
    return started + timedelta(seconds=min(seconds, _MAX_DEADLINE_SECONDS))


def expired(job: TrainJob, status: TrainJobStatus, now: datetime) -> TrainJobStatus | None:
    """Returns the final status of a job that is past its deadline, or else None."""
    if not (due := deadline(job, status)) or now < due:
        return None
    message = f"ran past activeDeadlineSeconds ({job.spec.active_deadline_seconds}); raise it"
    if status.message:
        message += f". Its last state: {status.message}"
    return ended(status, Phase.FAILED, Note(Reason.DEADLINE_EXCEEDED, message), now, ttl=0)
