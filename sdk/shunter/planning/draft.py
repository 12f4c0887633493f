"""A runtime's steps as a working copy, which the rules of `plan` edit in turn."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import ANCESTOR_LABEL, Role
from shunter.api.runtime import Dependency, ReplicatedJob, Runtime
from shunter.planning.merge import merge_into


@dataclass(eq=False)
class StepDraft:
    name: str
    role: Role | None
    replicas: int
    group: str
    depends_on: list[Dependency]
    template: Manifest

    @property
    def pod_template(self) -> Manifest:
        template: Manifest = self.template["spec"]["template"]
        return template

    @property
    def pod(self) -> Manifest:
        pod: Manifest = self.pod_template["spec"]
        return pod

    @property
    def pods_per_job(self) -> int:
        count: int = self.template["spec"].get("parallelism", 1)
        return count

    @property
    def containers(self) -> list[Manifest]:
        return [*self.pod.get("initContainers", []), *self.pod["containers"]]

    @property
    def main(self) -> Manifest:
        """The container that the step's role speaks of."""
        name = self.role and self.role.container
        return next(container for container in self.containers if container["name"] == name)

    @property
    def claims(self) -> set[str]:
        """The names of the PVCs among its volumes."""
        sources = (volume.get("persistentVolumeClaim") for volume in self.pod.get("volumes", []))
        return {source["claimName"] for source in sources if source}

    def mounts(self) -> Iterator[Manifest]:
        for container in self.containers:
            yield from container.get("volumeMounts", [])


def runtime_field(runtime: Runtime, path: str) -> str:
    return f'runtime "{runtime.name}" {path}'


def draft_steps(runtime: Runtime) -> list[StepDraft]:
    spec = runtime.spec.template.spec
    steps = [_draft(runtime, job) for job in spec.replicated_jobs]
    if spec.startup_policy and spec.startup_policy.startup_policy_order == "InOrder":
        for earlier, step in pairwise(steps):
            step.depends_on = [Dependency(name=earlier.name, status="Ready")]
    return steps


def role_of(job: ReplicatedJob) -> Role | None:
    # Runtimes from before Kubeflow Trainer 2.0 have the label on the pod.
    for metadata in (job.template.metadata, job.template.spec.template.metadata):
        if metadata and (value := (metadata.labels or {}).get(ANCESTOR_LABEL)):
            return Role(value) if value in list(Role) else None
    return None


def _draft(runtime: Runtime, job: ReplicatedJob) -> StepDraft:
    role = role_of(job)
    field = runtime_field(runtime, f'step "{job.name}"')
    if role and job.replicas != 1:
        raise InvalidInput(field, f"is the {role} step, so it needs replicas: 1")
    if role and role.container not in [c.name for c in job.template.spec.template.spec.containers]:
        raise InvalidInput(field, f'is the {role} step, so it needs a container "{role.container}"')
    depends_on = list(job.depends_on or [])
    return StepDraft(
        job.name, role, job.replicas, job.group_name, depends_on, job.template.manifest()
    )


def step_with_role(steps: Iterable[StepDraft], role: Role) -> StepDraft | None:
    return next((step for step in steps if step.role is role), None)


def completed_before(steps: Sequence[StepDraft]) -> dict[str, set[str]]:
    """For each step, those that have completed by the time that it starts."""
    waits = {step.name: step.depends_on for step in steps}
    graph = {name: [dependency.name for dependency in waits[name]] for name in waits}
    earlier: dict[str, set[str]] = {}
    for name in TopologicalSorter(graph).static_order():
        direct = {dependency.name for dependency in waits[name] if dependency.status == "Complete"}
        earlier[name] = direct.union(*(earlier[other] for other in graph[name]))
    return earlier


def add_tolerations(step: StepDraft, tolerations: Iterable[Manifest]) -> None:
    both = [*step.pod.get("tolerations", []), *tolerations]
    if unique := {json.dumps(toleration, sort_keys=True): toleration for toleration in both}:
        step.pod["tolerations"] = list(unique.values())


def set_env(container: Manifest, variables: Iterable[Manifest]) -> None:
    """A name that is there already keeps its place."""
    if variables := list(variables):
        merge_into(container, {"env": variables})


def set_defaults(container: Manifest, values: Mapping[str, str]) -> None:
    """A variable that the job or its runtime sets, in whatever way, is left as it is."""
    given = {entry["name"] for entry in container.get("env", [])}
    set_env(
        container, ({"name": n, "value": value} for n, value in values.items() if n not in given)
    )


def keep_together(step: StepDraft, labels: Mapping[str, str], topology: str) -> None:
    """The first pod with `labels` goes anywhere, and the others follow it."""
    affinity = step.pod.setdefault("affinity", {}).setdefault("podAffinity", {})
    affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(
        {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": topology}
    )


def env_value(container: Manifest, name: str) -> str | None:
    return next((v.get("value") for v in container.get("env", []) if v["name"] == name), None)
