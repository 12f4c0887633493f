"""The parts of Kubernetes' own types that Shunter reads."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shunter.api.errors import InvalidInput
from shunter.api.model import Manifest, Model, OpenModel
from shunter.api.quantity import Quantity, amount


class Metadata(OpenModel):
    name: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class ObjectMeta(Metadata):
    name: str
    namespace: str = "default"
    uid: str = ""
    creation_timestamp: str | None = None


class NameRef(Model):
    name: Annotated[str, Field(min_length=1, max_length=253)]


class EnvVar(Model):
    name: Annotated[str, Field(min_length=1)]
    value: str | None = None
    value_from: Manifest | None = None


class Resources(Model):
    requests: dict[str, Quantity] | None = None
    limits: dict[str, Quantity] | None = None
    claims: list[Manifest] | None = None

    @model_validator(mode="after")
    def _requests_fit_limits(self) -> Self:
        for name, limit in (self.limits or {}).items():
            if amount((self.requests or {}).get(name, 0)) > amount(limit):
                raise InvalidInput(f"requests.{name}", f"exceeds its limit of {limit}; lower it")
        return self


class VolumeMount(OpenModel):
    name: str
    mount_path: str
    sub_path: str | None = None


class ClaimSource(OpenModel):
    claim_name: str


class Volume(OpenModel):
    name: str
    persistent_volume_claim: ClaimSource | None = None


class Container(OpenModel):
    name: str
    image: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    working_dir: str | None = None
    env: list[EnvVar] | None = None
    env_from: list[Manifest] | None = None
    ports: list[Manifest] | None = None
    resources: Resources | None = None
    volume_mounts: list[VolumeMount] | None = None
    security_context: Manifest | None = None


class Toleration(OpenModel):
    key: str | None = None


class PodAffinity(OpenModel):
    required_during_scheduling_ignored_during_execution: list[Manifest] | None = None
    preferred_during_scheduling_ignored_during_execution: list[Manifest] | None = None


class Affinity(OpenModel):
    node_affinity: Manifest | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class PodSpec(OpenModel):
    containers: Annotated[list[Container], Field(min_length=1)]
    init_containers: list[Container] | None = None
    volumes: list[Volume] | None = None
    restart_policy: Literal["Never", "OnFailure"] | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Toleration] | None = None
    affinity: Affinity | None = None
    security_context: Manifest | None = None


class PodTemplate(Model):
    metadata: Metadata | None = None
    spec: PodSpec


class JobSpec(OpenModel):
    template: PodTemplate
    parallelism: Annotated[int, Field(ge=0)] | None = None
    completions: Annotated[int, Field(ge=0)] | None = None
    backoff_limit: Annotated[int, Field(ge=0)] | None = None
    completion_mode: Literal["Indexed", "NonIndexed"] | None = None


class JobTemplate(Model):
    metadata: Metadata | None = None
    spec: JobSpec


class ClaimSpec(OpenModel):
    access_modes: list[str] | None = None
    resources: Resources | None = None


class ClaimMetadata(Metadata):
    name: str


class ClaimTemplate(OpenModel):
    metadata: ClaimMetadata
    spec: ClaimSpec
