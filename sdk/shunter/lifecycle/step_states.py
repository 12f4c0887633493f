"""How far each step has come in the current attempt."""

from functools import cached_property
from graphlib import TopologicalSorter

from shunter.api.names import Role
from shunter.api.runtime import Dependency, SuccessPolicy
from shunter.api.status import StepStatus
from shunter.lifecycle.observed import JobState, Observed, PodState
from shunter.planning.plan import Plan, Step


class Tally:
    def __init__(self, plan: Plan, observed: Observed) -> None:
        self.plan, self.observed = plan, observed
        self.uid, self.attempt = plan.job.metadata.uid, observed.status.restarts or 0
        self.steps = {step.name: step for step in plan.steps}
        self.own = [j for j in observed.jobs.values() if j.owner_uid == self.uid]
        self.current = {
            job.name: job
            for job in self.own
            if job.attempt == self.attempt and (job.complete or not job.terminating)
        }
        self.finished = {
            *(observed.status.finished_jobs or []),
            *(job.name for job in self.current.values() if job.complete),
        }
        # A step may complete between the verdict on its attempt and the deletion of its Jobs.
        complete = self.finished | {job.name for job in self.own if job.complete}
        for step in plan.steps:
            if complete.issuperset(step.job_names):
                self.finished.update(step.job_names)

    @cached_property
    def failed(self) -> list[JobState]:
        """Earliest first."""
        jobs = [job for job in self.current.values() if job.name not in self.finished]
        return sorted(
            (j for j in jobs if j.failure), key=lambda j: (j.failure and j.failure.time) or ""
        )

    @cached_property
    def jobs_with_live_pods(self) -> set[str]:
        return {pod.job for pod in self.observed.pods if not pod.finished}

    @property
    def succeeded(self) -> bool:
        policy = self.plan.policies.success_policy or SuccessPolicy()
        targets = policy.target_replicated_jobs or list(self.steps)
        done = [name in self.finished for step in targets for name in self.steps[step].job_names]
        return any(done) if policy.operator == "Any" else all(done)

    def is_done(self, step: Step) -> bool:
        return self.finished.issuperset(step.job_names)

    def is_due(self, step: Step) -> bool:
        return not self.is_done(step) and all(map(self._is_met, step.depends_on))

    def unfinished_jobs(self, step: Step) -> list[JobState]:
        jobs = (self.current.get(name) for name in step.job_names if name not in self.finished)
        return [job for job in jobs if job and not job.finished]

    def pods_of(self, job: JobState) -> list[PodState]:
        return [pod for pod in self.observed.pods if pod.owner_uid == job.uid]

    def jobs_status(self) -> list[StepStatus]:
        counts = {step.name: self._counts(step) for step in self.plan.steps}
        for step in self._behind_ready_trainer():
            counts[step.name].ready = len(step.jobs) - counts[step.name].succeeded
        return list(counts.values())

    def _counts(self, step: Step) -> StepStatus:
        unfinished = self.unfinished_jobs(step)
        # Kueue hands the quota on once nothing is active, so a pod that is still stopping counts,
        # and so does a Job that could yet start one.
        suspending = self.plan.job.spec.suspend
        active = {j.name for j in unfinished if j.active or (suspending and not j.suspended)}
        active |= (self.jobs_with_live_pods & set(step.job_names)) - self.finished
        return StepStatus(
            name=step.name,
            succeeded=len(self.finished.intersection(step.job_names)),
            failed=sum(job.step == step.name for job in self.failed),
            active=len(active),
            ready=sum(job.ready and not job.suspended for job in unfinished),
            suspended=sum(job.suspended for job in unfinished),
        )

    def _is_met(self, dependency: Dependency) -> bool:
        step = self.steps[dependency.name]
        if dependency.status == "Complete":
            return self.is_done(step)
        ready = {job.name for job in self.unfinished_jobs(step) if job.ready and not job.suspended}
        return (self.finished | ready).issuperset(step.job_names)

    def _behind_ready_trainer(self) -> list[Step]:
        """Kueue evicts a job that is not all ready in time, and `exporter` is ready last."""
        trainer = next((step for step in self.plan.steps if step.role is Role.TRAINER), None)
        if not trainer or self.plan.job.spec.suspend:
            return []
        if not self._is_met(Dependency(name=trainer.name, status="Ready")):
            return []
        graph = {step.name: {d.name for d in step.depends_on} for step in self.plan.steps}
        behind = {trainer.name}
        for name in TopologicalSorter(graph).static_order():
            if graph[name] & behind:
                behind.add(name)
        return [s for s in self.plan.steps if s.name in behind and s is not trainer]
