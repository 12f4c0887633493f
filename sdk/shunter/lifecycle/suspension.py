"""`spec.suspend`, as the status shows it, and the edits that are made under it."""

from dataclasses import replace
from datetime import datetime

from shunter.api.errors import InvalidInput
from shunter.api.status import Phase, Reason, TrainJobStatus, timestamp
from shunter.api.trainjob import TrainJob
from shunter.lifecycle.actions import Decision, Note, SuspendJob, changed, with_condition
from shunter.lifecycle.observed import Observed
from shunter.planning.plan import Plan

SUSPENDED = Note(Reason.SUSPENDED, "suspended until spec.suspend is false")


def follow_suspension(job: TrainJob, status: TrainJobStatus, now: datetime) -> TrainJobStatus:
    if job.spec.suspend:
        return with_condition(status, Phase.SUSPENDED, SUSPENDED, now)
    if status.condition(Phase.SUSPENDED):
        resumes = (status.resumes or 0) + 1
        return changed(status, conditions=None, resume_time=timestamp(now), resumes=resumes)
    return changed(status, conditions=None)


def with_missed_suspension(plan: Plan, observed: Observed) -> Plan:
    """A job that was suspended, resized and resumed unseen goes through its suspension now."""
    sizes = {step.name: step.jobs[0]["spec"]["parallelism"] for step in plan.steps}
    running = (job for job in observed.jobs.values() if job.is_running_for(plan.job.metadata.uid))
    if all(job.size in (None, sizes.get(job.step, job.size)) for job in running):
        return plan
    spec = plan.job.spec.model_copy(update={"suspend": True})
    held = plan.job.model_copy(update={"spec": spec})
    # Any Job that is made meanwhile must be suspended too.
    steps = [
        replace(step, jobs=[job | {"spec": job["spec"] | {"suspend": True}} for job in step.jobs])
        for step in plan.steps
    ]
    return replace(plan, job=held, steps=steps)


def stay_suspended(
    job: TrainJob, error: InvalidInput, observed: Observed, now: datetime
) -> Decision:
    """A slip in an edit, as of numNodes, must not end a run that has come a long way."""
    fix = "" if job.spec.suspend else ", with spec.suspend true"
    note = Note(Reason.INVALID, f"{error}. The job stays suspended until that is mended{fix}")
    running = [j for j in observed.jobs.values() if j.is_running_for(job.metadata.uid)]
    # Kueue hands the quota on once nothing is active.
    busy = {j.step for j in running} | {pod.step for pod in observed.pods if not pod.finished}
    steps = [
        step if step.name in busy else step.model_copy(update={"active": 0, "ready": 0})
        for step in observed.status.jobs_status or []
    ]
    status = with_condition(changed(observed.status, jobs_status=steps), Phase.SUSPENDED, note, now)
    return Decision(status, [SuspendJob(j.name, j.uid) for j in running])
