"""The `options` of `TrainerClient.train`. Each edits the TrainJob before it is checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pydantic.alias_generators import to_camel

from shunter.api.base import Manifest
from shunter.client.reward_source import module_source
from shunter.client.submission import sized
from shunter.training.rewards import FROM_SDK, SOURCE_VARIABLE

_MANAGER = "trainer.kubeflow.org/kubeflow-sdk"


@dataclass
class Name:
    """The job's name."""

    name: str

    def __call__(self, job: Manifest) -> None:
        job["metadata"]["name"] = self.name


@dataclass
class Labels:
    """Labels for the job."""

    labels: dict[str, str]

    def __call__(self, job: Manifest) -> None:
        job["metadata"].setdefault("labels", {}).update(self.labels)


@dataclass
class Annotations:
    """Annotations for the job."""

    annotations: dict[str, str]

    def __call__(self, job: Manifest) -> None:
        job["metadata"].setdefault("annotations", {}).update(self.annotations)


@dataclass
class TrainerCommand:
    """The trainer's command."""

    command: list[str]

    def __call__(self, job: Manifest) -> None:
        job["spec"].setdefault("trainer", {})["command"] = self.command


@dataclass
class TrainerArgs:
    """The trainer's arguments. They follow a BuiltinTrainer's settings, and so override them."""

    args: list[str]

    def __call__(self, job: Manifest) -> None:
        trainer = job["spec"].setdefault("trainer", {})
        trainer["args"] = [*trainer.get("args", []), *self.args]


@dataclass
class Rewards:
    """GRPO's rewards: Python functions with TRL's signature, and entries of `grpo.rewards`."""

    rewards: Sequence[Callable[..., Any] | str]
    weights: Sequence[float] | None = None

    def __call__(self, job: Manifest) -> None:
        if functions := [each for each in self.rewards if not isinstance(each, str)]:
            # Kubernetes would replace $(NAME), and turns $$ back into $.
            source = sized(module_source(functions).replace("$", "$$"), "rewards")
            trainer = job["spec"].setdefault("trainer", {})
            variable = {"name": SOURCE_VARIABLE, "value": source}
            trainer["env"] = [*(trainer.get("env") or []), variable]
        names = (r if isinstance(r, str) else f"{FROM_SDK}:{r.__name__}" for r in self.rewards)
        args = ["objective=grpo", f"grpo.rewards=[{','.join(names)}]"]
        args += [f"grpo.reward_weights={list(self.weights)}"] if self.weights else []
        TrainerArgs(args)(job)


@dataclass
class ActiveDeadlineSeconds:
    """How long the job may run."""

    seconds: int

    def __call__(self, job: Manifest) -> None:
        job["spec"]["activeDeadlineSeconds"] = self.seconds


@dataclass
class ContainerPatch:
    """Changes to one container."""

    name: str
    env: list[Manifest] | None = None
    volume_mounts: list[Manifest] | None = None
    security_context: Manifest | None = None


@dataclass
class PodSpecPatch:
    """Changes to a pod's spec."""

    service_account_name: str | None = None
    volumes: list[Manifest] | None = None
    init_containers: list[ContainerPatch] | None = None
    containers: list[ContainerPatch] | None = None
    image_pull_secrets: list[Manifest] | None = None
    security_context: Manifest | None = None
    node_selector: dict[str, str] | None = None
    affinity: Manifest | None = None
    tolerations: list[Manifest] | None = None
    scheduling_gates: list[Manifest] | None = None


@dataclass
class PodTemplatePatch:
    """Changes to a pod template."""

    metadata: Manifest | None = None
    spec: PodSpecPatch | None = None


@dataclass
class JobSpecPatch:
    """Changes to a Job's spec."""

    template: PodTemplatePatch | None = None


@dataclass
class JobTemplatePatch:
    """Changes to a Job template."""

    metadata: Manifest | None = None
    spec: JobSpecPatch | None = None


@dataclass
class ReplicatedJobPatch:
    """Changes to one step."""

    name: str
    template: JobTemplatePatch | None = None


@dataclass
class JobSetSpecPatch:
    """Changes to the steps."""

    replicated_jobs: list[ReplicatedJobPatch] | None = None


@dataclass
class JobSetTemplatePatch:
    """Changes to the JobSet template."""

    metadata: Manifest | None = None
    spec: JobSetSpecPatch | None = None


@dataclass
class TrainingRuntimeSpecPatch:
    """Changes to a runtime's spec."""

    template: JobSetTemplatePatch | None = None


@dataclass
class RuntimePatch:
    """An entry of `spec.runtimePatches`."""

    training_runtime_spec: TrainingRuntimeSpecPatch | None = None

    def __call__(self, job: Manifest) -> None:
        patches = job["spec"].setdefault("runtimePatches", [])
        manager = f"{_MANAGER}-{len(patches) + 1}" if patches else _MANAGER
        patches.append({"manager": manager, **_as_manifest(self)})


def _as_manifest(value: Any) -> Any:
    if is_dataclass(value):
        return {to_camel(f.name): _as_manifest(getattr(value, f.name)) for f in fields(value)}
    return [_as_manifest(item) for item in value] if isinstance(value, list) else value
