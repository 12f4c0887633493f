"""Applies a TrainJob's patches, in any of their three spellings, to the runtime's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shunter.api.base import Manifest, refuse_repeats
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.names import Role
from shunter.api.runtime import Runtime
from shunter.api.size_limits import check_plan_size
from shunter.api.trainjob import TrainJob
from shunter.planning.draft import StepDraft, add_tolerations
from shunter.planning.kueue import is_kueues
from shunter.planning.merge import merge_into

_OWN_ENV_FIELDS = {
    Role.TRAINER.container: "spec.trainer.env",
    Role.DATASET.container: "spec.initializer.dataset.env",
    Role.MODEL.container: "spec.initializer.model.env",
}


@dataclass(frozen=True)
class StepPatch:
    field: str
    step: str
    template: Manifest
    by_kueue: bool


def step_patches(job: TrainJob, steps: Sequence[StepDraft]) -> list[StepPatch]:
    patches = list(_in_order(job))
    known = {step.name: step for step in steps}
    for patch in patches:
        if patch.step not in known:
            fix = suggestion(patch.step, known)
            raise InvalidInput(patch.field, f'the runtime has no step "{patch.step}"; {fix}')
    check_plan_size((patch.template, max(1, known[patch.step].replicas)) for patch in patches)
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


def jobset_metadata(job: TrainJob, runtime: Runtime) -> Manifest:
    """What Kubeflow would put on its JobSet. There is none here, but Volcano's queue is in it."""
    metadata = runtime.spec.template.metadata
    merged = metadata.manifest() if metadata else {}
    merge_into(merged, {"labels": job.spec.labels or {}, "annotations": job.spec.annotations or {}})
    for patch in job.spec.runtime_patches or []:
        template = patch.manifest().get("trainingRuntimeSpec", {}).get("template", {})
        merge_into(merged, template.get("metadata", {}))
    return merged


def _in_order(job: TrainJob) -> Iterator[StepPatch]:
    spec = job.spec.manifest()
    for spelling in ("podSpecOverrides", "podTemplateOverrides"):
        for index, override in enumerate(spec.get(spelling, [])):
            targets = override.pop("targetJobs")
            pod = {"spec": override} if spelling == "podSpecOverrides" else override
            for name in dict.fromkeys(target["name"] for target in targets):
                template = {"spec": {"template": pod}}
                yield StepPatch(f"spec.{spelling}[{index}]", name, template, is_kueues(override))
    for index, patch in enumerate(spec.get("runtimePatches", [])):
        jobset = patch.get("trainingRuntimeSpec", {}).get("template", {}).get("spec", {})
        for step in jobset.get("replicatedJobs", []):
            field, template = f"spec.runtimePatches[{index}]", step.get("template", {})
            yield StepPatch(field, step["name"], template, is_kueues(patch))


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
