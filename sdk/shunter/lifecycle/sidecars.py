"""Stops containers that outlive their pod's main container, which Kubernetes would not do."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from shunter.api.status import Reason, TrainJobStatus, timestamp
from shunter.lifecycle.actions import Action, Delete, StopPod
from shunter.lifecycle.observed import JobState, Lingering, Observed, SharedFiles
from shunter.lifecycle.status import Note
from shunter.planning.plan import Plan

# A container that can read the files of a user's own code may be uploading them. Files on a pod
# volume would be lost with the pod, so a container that reads those is never stopped.
_GRACE_PERIODS = {
    SharedFiles.NOWHERE: timedelta(seconds=10),
    SharedFiles.PERSISTENT_VOLUME: timedelta(minutes=30),
    SharedFiles.POD_VOLUME: None,
}
_NEVER = datetime.max.replace(tzinfo=UTC)


def with_ended_jobs(plan: Plan, observed: Observed, now: datetime) -> Observed:
    """Marks a Job complete once its main containers have succeeded and the grace period is over."""
    ended = {
        job.name: replace(job, complete=True, active=False)
        for job, _, due in _waits(plan, observed)
        if due and due <= now
    }
    return replace(observed, jobs={**observed.jobs, **ended}) if ended else observed


def sidecar_wait(plan: Plan, observed: Observed) -> tuple[Note | None, datetime | None]:
    """Returns a note about the container that will be stopped first, and the time of that stop."""
    waits = sorted(_waits(plan, observed), key=lambda wait: wait[2] or _NEVER)
    for job, lingering, due in waits:
        problem = f'{job.step} has finished, but its container "{lingering.other}" still runs'
        fate = f"is stopped at {timestamp(due)}" if due else "may be uploading from a pod volume"
        fix = "an init container with restartPolicy: Always would end with it"
        return Note(Reason.WAITING_FOR_POD, f"{problem}, and {fate}; {fix}"), due
    return None, None


def stop_sidecars(uid: str, status: TrainJobStatus, observed: Observed) -> Iterator[Action]:
    """Yields the stops. A stopped pod counts as failed, so a success must be in `status` first."""
    jobs = {job.uid: job for job in observed.running_jobs(uid)}
    deleted = set()
    for pod in observed.pods:
        if not pod.lingering or pod.stopped or not (job := jobs.get(pod.owner_uid)):
            continue
        is_recorded = job.name in (status.finished_jobs or [])
        if is_recorded and job.has_retries:  # Kubernetes would run it again
            if job.uid not in deleted:
                deleted.add(job.uid)
                yield Delete("Job", job.name, job.uid)
        elif is_recorded or (pod.lingering.code and not status.ending):
            yield StopPod(pod.name, pod.uid)


def _waits(plan: Plan, observed: Observed) -> Iterator[tuple[JobState, Lingering, datetime | None]]:
    """Yields each Job that waits only for such containers, with the end of its grace period."""
    owners = {pod.owner_uid for pod in observed.pods if pod.lingering}
    for job in observed.running_jobs(plan.job.metadata.uid):
        if job.uid not in owners or job.name in (observed.status.finished_jobs or []):
            continue
        pods = [pod for pod in observed.pods if pod.owner_uid == job.uid and not pod.terminating]
        waiting = [pod.lingering for pod in pods if pod.lingering and not pod.lingering.code]
        done = len(waiting) + sum(pod.phase == "Succeeded" for pod in pods)
        if waiting and done >= (job.size or len(pods)):
            last = max(waiting, key=lambda lingering: lingering.since)
            # Shunter's engines write their results to the PVC, and export them in a later step.
            shared = SharedFiles.NOWHERE if plan.has_checkpoints else last.shares_files
            period = _GRACE_PERIODS[shared]
            yield job, last, datetime.fromisoformat(last.since) + period if period else None
