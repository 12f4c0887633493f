"""Which Jobs to start, suspend or replace, and what stands in the way."""

from collections.abc import Iterator

from shunter.api.base import Manifest
from shunter.api.status import Phase, Reason
from shunter.lifecycle.actions import Action, Apply, Create, Delete, Note, SuspendJob
from shunter.lifecycle.groundwork import lay_groundwork, name_in_use
from shunter.lifecycle.step_states import Tally
from shunter.planning.jobs import for_attempt
from shunter.planning.plan import Step


def next_moves(tally: Tally, resumes: int, *, pausing: bool) -> Iterator[Action | Note]:
    suspend = tally.plan.job.spec.suspend
    for job in tally.own:
        if job.terminating or job.name in tally.finished:
            continue
        # A suspended Job is made anew, so that it takes the patches that came in the meantime.
        if job.attempt < tally.attempt or (job.suspended and not suspend):
            yield Delete("Job", job.name, job.uid)
        elif suspend and not job.suspended:
            yield SuspendJob(job.name, job.uid)

    groundwork = list(lay_groundwork(tally.plan, tally.observed))
    if waits := [move for move in groundwork if isinstance(move, Note)]:
        yield waits[0]
    elif not earlier_attempt_remains(tally) and not pausing:
        yield from groundwork
        for step in filter(tally.is_due, tally.plan.steps):
            yield from _start(tally, step, resumes)


def earlier_attempt_remains(tally: Tally) -> bool:
    """Whether anything of an earlier attempt might still write to the volume."""
    jobs = {job.uid: job for job in tally.observed.jobs.values()}
    old_jobs = any(j.attempt < tally.attempt and j.name not in tally.finished for j in tally.own)
    old_pods = any(not p.finished and p.owner_uid not in jobs for p in tally.observed.pods)
    return old_jobs or (old_pods and tally.observed.status.phase == Phase.RESTARTING)


def _start(tally: Tally, step: Step, resumes: int) -> Iterator[Action | Note]:
    for manifest, name in zip(step.jobs, step.job_names, strict=True):
        if name in tally.finished or name in tally.current:
            continue
        if name in tally.observed.jobs:
            yield name_in_use("Job", name)
        elif name in tally.jobs_with_live_pods:
            yield Note(Reason.WAITING_FOR_POD, f"waiting for the old pods of {step.name} to stop")
        else:
            if step.in_pod_group and tally.plan.pod_group and not tally.plan.job.spec.suspend:
                yield Apply(_without_finished(tally, tally.plan.pod_group))
            yield Create(for_attempt(manifest, tally.attempt, resumes))


def _without_finished(tally: Tally, group: Manifest) -> Manifest:
    """After a resume or a restart, a member that has finished does not come back."""
    jobs = (job for step in tally.plan.steps if step.in_pod_group for job in step.jobs)
    pods = sum(
        j["spec"]["parallelism"] for j in jobs if j["metadata"]["name"] not in tally.finished
    )
    return group | {"spec": group["spec"] | {"minMember": pods}}
