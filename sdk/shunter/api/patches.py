"""What a TrainJob may change in its runtime: `runtimePatches` and the two older spellings."""

from typing import Annotated

from pydantic import Field

from shunter.api.base import Manifest, Model, immutable, keyed_by
from shunter.api.core import Affinity, EnvVar, NameRef, Toleration, Volume, VolumeMount


class MetadataPatch(Model):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class ContainerPatch(Model):
    name: str
    env: list[EnvVar] | None = None
    volume_mounts: list[VolumeMount] | None = None
    security_context: Manifest | None = None


class PodSpecPatch(Model):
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


class PodTemplatePatch(Model):
    metadata: MetadataPatch | None = None
    spec: PodSpecPatch | None = None


class JobSpecPatch(Model):
    template: PodTemplatePatch | None = None


class JobTemplatePatch(Model):
    metadata: MetadataPatch | None = None
    spec: JobSpecPatch | None = None


class ReplicatedJobPatch(Model):
    name: str
    template: JobTemplatePatch | None = None


class JobSetSpecPatch(Model):
    replicated_jobs: list[ReplicatedJobPatch] | None = Field(
        None, max_length=100, json_schema_extra=keyed_by("name")
    )


class JobSetTemplatePatch(Model):
    metadata: MetadataPatch | None = None
    spec: JobSetSpecPatch | None = None


class RuntimeSpecPatch(Model):
    template: JobSetTemplatePatch | None = None


class RuntimePatch(Model):
    manager: Annotated[str, Field(min_length=1, max_length=253)]
    time: str | None = None
    training_runtime_spec: RuntimeSpecPatch | None = None


class PodSpecOverride(Model):
    """Kubeflow Trainer 2.0's spelling."""

    target_jobs: list[NameRef]
    service_account_name: str | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Toleration] | None = None
    scheduling_gates: list[NameRef] | None = None
    volumes: list[Volume] | None = None
    containers: list[ContainerPatch] | None = None
    init_containers: list[ContainerPatch] | None = None


class OverriddenPodSpec(Model):
    service_account_name: str | None = None
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    tolerations: list[Toleration] | None = None
    scheduling_gates: list[NameRef] | None = None
    image_pull_secrets: list[NameRef] | None = None
    volumes: list[Volume] | None = None
    containers: list[ContainerPatch] | None = None
    init_containers: list[ContainerPatch] | None = None


class PodTemplateOverride(Model):
    """Kubeflow Trainer 2.1's spelling."""

    target_jobs: list[NameRef]
    metadata: MetadataPatch | None = None
    spec: OverriddenPodSpec | None = None
