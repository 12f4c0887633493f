"""The schema of `runtimePatches`, which mirrors a runtime's, and of its two predecessors."""

from typing import Annotated, Generic

from pydantic import Field

from shunter.api.base import M, Manifest, Model, immutable, keyed_by
from shunter.api.core import Affinity, EnvVar, NameRef, Toleration, Volume, VolumeMount


class MetadataPatch(Model):
    """Labels and annotations to add."""

    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class ContainerPatch(Model):
    """The container fields that a TrainJob may patch."""

    name: str
    env: list[EnvVar] | None = None
    volume_mounts: list[VolumeMount] | None = None
    security_context: Manifest | None = None


class PodSpecPatch(Model):
    """The pod fields that a TrainJob may patch."""

    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    tolerations: list[Toleration] | None = Field(None, max_length=128)
    scheduling_gates: list[NameRef] | None = Field(None, max_length=16)
    service_account_name: str | None = Field(None, max_length=253, json_schema_extra=immutable())
    volumes: list[Volume] | None = Field(None, max_length=128, json_schema_extra=immutable())
    image_pull_secrets: list[NameRef] | None = Field(
        None, max_length=64, json_schema_extra=immutable()
    )
    security_context: Manifest | None = Field(None, json_schema_extra=immutable())
    termination_grace_period_seconds: int | None = Field(None, ge=0, json_schema_extra=immutable())
    containers: list[ContainerPatch] | None = Field(
        None, max_length=64, json_schema_extra=immutable()
    )
    init_containers: list[ContainerPatch] | None = Field(
        None, max_length=64, json_schema_extra=immutable()
    )


class TemplatePatch(Model, Generic[M]):
    """A patch of a pod, Job or JobSet template."""

    metadata: MetadataPatch | None = None
    spec: M | None = None


class SpecPatch(Model, Generic[M]):
    """A patch of a Job's or a runtime's spec, of which only the template can change."""

    template: TemplatePatch[M] | None = None


class ReplicatedJobPatch(Model):
    """A patch of the step with this name."""

    name: str
    template: TemplatePatch[SpecPatch[PodSpecPatch]] | None = None


class JobSetSpecPatch(Model):
    """The patches of the runtime's steps."""

    replicated_jobs: list[ReplicatedJobPatch] | None = Field(
        None, max_length=100, json_schema_extra=keyed_by("name")
    )


class RuntimePatch(Model):
    """An entry of `runtimePatches`: one manager's changes to the runtime."""

    manager: Annotated[str, Field(min_length=1, max_length=253)]
    time: str | None = None
    training_runtime_spec: SpecPatch[JobSetSpecPatch] | None = None


class _OverriddenFields(Model):
    service_account_name: str | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Toleration] | None = None
    scheduling_gates: list[NameRef] | None = None
    volumes: list[Volume] | None = None
    containers: list[ContainerPatch] | None = None
    init_containers: list[ContainerPatch] | None = None


class PodSpecOverride(_OverriddenFields):
    """An entry of `podSpecOverrides`, the patch format of Kubeflow Trainer 2.0."""

    target_jobs: list[NameRef]


class OverriddenPodSpec(_OverriddenFields):
    """The pod fields that `podTemplateOverrides` may set."""

    affinity: Affinity | None = None
    image_pull_secrets: list[NameRef] | None = None


class PodTemplateOverride(Model):
    """An entry of `podTemplateOverrides`, the patch format of Kubeflow Trainer 2.1."""

    target_jobs: list[NameRef]
    metadata: MetadataPatch | None = None
    spec: OverriddenPodSpec | None = None
