"""Editable copies of a runtime's steps, and the TrainJob's patches to them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from shunter.api.annotations import Annotations
from shunter.api.base import Manifest, refuse_repeats
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.limits import check_plan_size
from shunter.api.names import Role
from shunter.api.runtime import Dependency, JobSetSpec, ReplicatedJob, Runtime
from shunter.api.trainjob import Trainer, TrainJob
from shunter.planning import legacy
from shunter.planning.kueue import is_from_kueue

# The lists that Kubernetes' strategic merge patch merges entry by entry, and their keys.
_LIST_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "volumeMounts": "mountPath",
}
# A variable or volume has exactly one source, so these entries are replaced and not merged.
_REPLACED_ENTRIES = ("env", "volumes")
_ROLES = {role.value: role for role in Role}
_OWN_ENV_FIELDS = {
    Role.TRAINER.container: "spec.trainer.env",
    Role.DATASET.container: "spec.initializer.dataset.env",
    Role.MODEL.container: "spec.initializer.model.env",
}


def copy_json(value: Any) -> Any:
    """Deep-copy dicts and lists, in a fraction of the time that `copy.deepcopy` takes."""
    if isinstance(value, dict):
        return {key: copy_json(item) for key, item in value.items()}
    return [copy_json(item) for item in value] if isinstance(value, list) else value


def merge_into(target: Manifest, patch: Manifest) -> None:
    """Apply a strategic merge patch in place. `target` shares nothing with `patch` afterwards."""
    for field, value in patch.items():
        if isinstance(value, dict) and isinstance(target.get(field), dict):
            merge_into(target[field], value)
        elif isinstance(value, list) and field in _LIST_KEYS:
            _merge_entries(target.setdefault(field, []), value, field)
        else:
            target[field] = copy_json(value)


def _merge_entries(entries: list[Manifest], patches: list[Manifest], field: str) -> None:
    key = _LIST_KEYS[field]
    by_key: dict[Any, Manifest] = {entry.get(key): entry for entry in entries}
    for patch in patches:
        if (entry := by_key.get(patch.get(key))) is None:
            entry = by_key[patch.get(key)] = {}
            entries.append(entry)
        if field in _REPLACED_ENTRIES:
            entry.clear()
        merge_into(entry, patch)


@dataclass(eq=False)
class StepDraft:
    """One of the runtime's replicatedJobs, whose Job template planning edits in place."""

    name: str
    role: Role | None
    replicas: int
    group: str
    depends_on: list[Dependency]
    template: Manifest
    serves_trainer: bool = False
    """True for MPI's workers, which run for as long as the trainer does."""

    @cached_property
    def pod_template(self) -> Manifest:
        template: Manifest = self.template["spec"]["template"]
        return template

    @cached_property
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

    @cached_property
    def main(self) -> Manifest:
        """The container that is named after the step's role, or else `node` or the first one."""
        name = (self.role or Role.TRAINER).container
        return next((c for c in self.containers if c["name"] == name), self.pod["containers"][0])

    @property
    def pvcs(self) -> set[str]:
        """The names of the PVCs among its volumes."""
        return {pvc for volume in self.pod.get("volumes", []) if (pvc := pvc_of(volume))}

    @property
    def volumes(self) -> dict[str, Manifest]:
        return {volume["name"]: volume for volume in self.pod.get("volumes", [])}

    def mount(self, volume: Manifest, mount: Manifest) -> None:
        """Add a volume to the pod, and mount it in the main container."""
        merge_into(self.pod, {"volumes": [volume]})
        merge_into(self.main, {"volumeMounts": [mount]})

    def mount_containing(self, path: PurePosixPath) -> Manifest | None:
        """Return the innermost of the main container's mounts that contains `path`."""
        mounts = (
            m for m in self.main.get("volumeMounts", []) if path.is_relative_to(m["mountPath"])
        )
        return max(mounts, key=lambda mount: len(mount["mountPath"]), default=None)

    def mounts(self) -> Iterator[Manifest]:
        for container in self.containers:
            yield from container.get("volumeMounts", [])


@dataclass(frozen=True)
class JobDraft:
    """A TrainJob, its runtime, and the steps that the rules of planning edit in turn."""

    job: TrainJob
    runtime: Runtime
    annotations: Annotations
    steps: Sequence[StepDraft]
    accepted: bool
    """True if the job has passed its checks before, so that a new rule must not refuse it."""

    @property
    def jobset(self) -> JobSetSpec:
        return self.runtime.spec.template.spec

    @cached_property
    def spec(self) -> Trainer:
        """The job's `spec.trainer`."""
        return self.job.spec.trainer or Trainer()

    @cached_property
    def trainer(self) -> StepDraft:
        """The trainer step, of a runtime that has one."""
        return next(step for step in self.steps if step.role is Role.TRAINER)

    @property
    def workers(self) -> list[StepDraft]:
        return [step for step in self.steps if step.serves_trainer]

    @property
    def subdomain(self) -> str:
        return (self.jobset.network and self.jobset.network.subdomain) or self.job.name

    def step(self, role: Role) -> StepDraft | None:
        return next((step for step in self.steps if step.role is role), None)

    def steps_with(self, *roles: Role) -> list[StepDraft]:
        return [step for step in self.steps if step.role in roles]

    def hostname(self, step: StepDraft, replica: int = 0, pod: int = 0) -> str:
        return f"{self.job.name}-{step.name}-{replica}-{pod}.{self.subdomain}"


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
    return _ROLES.get(legacy.ancestor_label(job) or "")


def _draft(runtime: Runtime, job: ReplicatedJob) -> StepDraft:
    role = role_of(job)
    field = runtime_field(runtime, f'step "{job.name}"')
    if role and job.replicas != 1:
        raise InvalidInput(field, f"is the {role} step, so it needs replicas: 1")
    if role and role.container not in [c.name for c in job.template.spec.template.spec.containers]:
        raise InvalidInput(field, f'is the {role} step, so it needs a container "{role.container}"')
    depends_on, template = list(job.depends_on or []), job.template.manifest()
    return StepDraft(job.name, role, job.replicas, job.group_name, depends_on, template)


def completed_before(steps: Sequence[StepDraft]) -> dict[str, set[str]]:
    """Map each step to the steps that are complete by the time it starts."""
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
    """Add or replace environment variables. A replaced variable keeps its position."""
    if variables := list(variables):
        merge_into(container, {"env": variables})


def set_values(container: Manifest, values: Mapping[str, str]) -> None:
    set_env(container, ({"name": name, "value": value} for name, value in values.items()))


def set_defaults(container: Manifest, values: Mapping[str, str]) -> None:
    """Set only the variables that the container does not have, as a value or a reference."""
    given = env_names(container)
    set_values(container, {name: value for name, value in values.items() if name not in given})


def env_names(container: Manifest) -> set[str]:
    return {entry["name"] for entry in container.get("env", [])}


def pvc_of(volume: Manifest) -> str | None:
    name: str | None = volume.get("persistentVolumeClaim", {}).get("claimName")
    return name


def mount_paths(container: Manifest) -> set[str]:
    return {mount["mountPath"].rstrip("/") for mount in container.get("volumeMounts", [])}


def literal(text: str) -> str:
    """Escape text so that Kubernetes expands no $(VARIABLE) in it."""
    return text.replace("$", "$$")


def env_value(container: Manifest, name: str) -> str | None:
    return next((v.get("value") for v in container.get("env", []) if v["name"] == name), None)


def keep_together(step: StepDraft, labels: Mapping[str, str], topology: str) -> None:
    """Require all pods with `labels` to run in the same zone or on the same node."""
    affinity = step.pod.setdefault("affinity", {}).setdefault("podAffinity", {})
    affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(
        {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": topology}
    )


@dataclass(frozen=True)
class StepPatch:
    """A patch of one step's Job template, with the TrainJob field that it came from."""

    field: str
    step: str
    template: Manifest
    by_kueue: bool


def step_patches(draft: JobDraft) -> list[StepPatch]:
    """Return the job's patches in the order in which they apply."""
    patches = list(_in_order(draft.job))
    known = {step.name: step for step in draft.steps}
    for patch in patches:
        if patch.step not in known:
            fix = suggestion(patch.step, known)
            raise InvalidInput(patch.field, f'the runtime has no step "{patch.step}"; {fix}')
    check_plan_size([(patch.template, max(1, known[patch.step].replicas)) for patch in patches])
    return patches


def apply_patches(step: StepDraft, patches: Sequence[StepPatch]) -> None:
    # Kueue chooses a flavor by the pod's own tolerations, and its patch lists only the flavor's.
    before_kueue = None
    for patch in patches:
        if patch.step == step.name:
            _check_containers(step, patch)
            if patch.by_kueue and before_kueue is None:
                before_kueue = step.pod.get("tolerations", [])
            merge_into(step.template, patch.template)
    if before_kueue:
        add_tolerations(step, before_kueue)


def jobset_metadata(draft: JobDraft) -> Manifest:
    """Return the metadata that Kubeflow would give its JobSet. It names Volcano's queue."""
    metadata = draft.runtime.spec.template.metadata
    merged = metadata.manifest() if metadata else {}
    merge_into(merged, legacy.jobset_patch(draft.job.spec))
    for patch in draft.job.spec.runtime_patches or []:
        template = patch.manifest().get("trainingRuntimeSpec", {}).get("template", {})
        merge_into(merged, template.get("metadata", {}))
    return merged


def _in_order(job: TrainJob) -> Iterator[StepPatch]:
    for field, name, pod in legacy.overrides(job.spec):
        yield StepPatch(field, name, {"spec": {"template": pod}}, is_from_kueue(pod))
    for index, patch in enumerate(entry.manifest() for entry in job.spec.runtime_patches or []):
        jobset = patch.get("trainingRuntimeSpec", {}).get("template", {}).get("spec", {})
        for step in jobset.get("replicatedJobs", []):
            field, template = f"spec.runtimePatches[{index}]", step.get("template", {})
            yield StepPatch(field, step["name"], template, is_from_kueue(patch))


def _check_containers(step: StepDraft, patch: StepPatch) -> None:
    pod = patch.template.get("spec", {}).get("template", {}).get("spec", {})
    for kind in ("containers", "initContainers"):
        known = {container["name"] for container in step.pod.get(kind, [])}
        refuse_repeats(patch.field, [container["name"] for container in pod.get(kind, [])])
        for container in pod.get(kind, []):
            name = container["name"]
            if name not in known:
                problem = f'step "{step.name}" has no "{name}" in {kind}'
                raise InvalidInput(patch.field, f"{problem}; {suggestion(name, known)}")
            if container.get("env") and name in _OWN_ENV_FIELDS:
                fix = f"use {_OWN_ENV_FIELDS[name]}"
                raise InvalidInput(patch.field, f'cannot set env on "{name}"; {fix}')
