"""Pods whose main container has ended while another one runs on. Kubernetes would wait for ever."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from shunter.api.status import Reason, TrainJobStatus, timestamp
from shunter.lifecycle.actions import Action, Delete, Note, StopPod
from shunter.lifecycle.observed import JobState, Observed, PodState
from shunter.planning.plan import Plan

_TO_FLUSH = timedelta(seconds=10)
# Beside a user's own code, a container that can read its files may be uploading the only copy.
_TO_UPLOAD = timedelta(minutes=30)


def with_ended_jobs(plan: Plan, observed: Observed, now: datetime) -> Observed:
    """A Job is complete once all its main containers have succeeded and the others had time."""
    ended = {
        job.name: replace(job, complete=True, active=False)
        for job, _, due in _waits(plan, observed)
        if due <= now
    }
    return replace(observed, jobs={**observed.jobs, **ended}) if ended else observed


def sidecar_wait(plan: Plan, observed: Observed) -> tuple[Note, datetime] | None:
    for job, pod, due in _waits(plan, observed):
        assert pod.lingering
        problem = f'{job.step} has finished, but its container "{pod.lingering.other}" runs on'
        fix = "an init container with restartPolicy: Always would end with it"
        message = f"{problem}, and is stopped at {timestamp(due)}; {fix}"
        return Note(Reason.WAITING_FOR_POD, message), due
    return None


def stop_sidecars(uid: str, status: TrainJobStatus, observed: Observed) -> Iterator[Action]:
    """A stopped pod counts as failed, so a success is stopped only once the status records it."""
    jobs = {job.uid: job for job in observed.jobs.values() if job.is_running_for(uid)}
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


def _waits(plan: Plan, observed: Observed) -> Iterator[tuple[JobState, PodState, datetime]]:
    for owner in sorted({pod.owner_uid for pod in observed.pods if pod.lingering}):
        job = next((job for job in observed.jobs.values() if job.uid == owner), None)
        if not job or not job.is_running_for(plan.job.metadata.uid):
            continue
        if job.name in (observed.status.finished_jobs or []):
            continue
        pods = [pod for pod in observed.pods if pod.owner_uid == owner and not pod.terminating]
        waits = [(p, p.lingering) for p in pods if p.lingering and not p.lingering.code]
        done = len(waits) + sum(pod.phase == "Succeeded" for pod in pods)
        if waits and done >= (job.size or len(pods)):
            pod, last = max(waits, key=lambda wait: wait[1].since)
            may_upload = last.shares_files and not plan.has_checkpoints
            time = _TO_UPLOAD if may_upload else _TO_FLUSH
            yield job, pod, datetime.fromisoformat(last.since) + time
