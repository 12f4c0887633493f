"""The fields of Kubernetes' core and batch types that Shunter reads, under Kubernetes' names."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Generic, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from shunter.api.base import M, Manifest, Model, OpenModel
from shunter.api.errors import InvalidInput
from shunter.api.limits import check_spec_size

# The kubernetes package has a parser, but importing it takes longer than all of `shunter plan`.
_FACTORS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)([numkMGTPE]|[KMGTPE]i|)")


def amount(quantity: object) -> Decimal:
    """Parse a Kubernetes quantity, such as 500m or 16Gi."""
    return _amount(str(quantity)[:64])


@lru_cache(maxsize=1024)
def _amount(text: str) -> Decimal:
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError("must be a quantity, such as 2, 500m or 16Gi")
    return Decimal(match[1]) * _FACTORS[match[2]]


def _checked(quantity: object) -> object:
    if amount(quantity) >= 2**63:
        raise ValueError("is too large for Kubernetes; check its unit")
    return quantity


# Untyped in the CRD: int-or-string would refuse the `cpu: 0.5` that a pod accepts.
Quantity = Annotated[int | float | str, PlainValidator(_checked), WithJsonSchema({})]


class Metadata(OpenModel):
    """The metadata of a template, whose name is optional."""

    name: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class ObjectMeta(Metadata):
    """The metadata of a stored object."""

    name: str
    namespace: str = "default"
    uid: str = ""
    creation_timestamp: str | None = None


class Resource(Model):
    """The fields that a TrainJob and a runtime share. An oversized spec is refused unparsed."""

    api_version: Literal["trainer.kubeflow.org/v1alpha1"]
    kind: str
    metadata: ObjectMeta

    @model_validator(mode="before")
    @classmethod
    def _is_within_limits(cls, data: object) -> object:
        if isinstance(data, dict):
            check_spec_size(data.get("spec"))
        return data

    @property
    def name(self) -> str:
        return self.metadata.name


class NameRef(Model):
    """A reference to an object by name."""

    name: Annotated[str, Field(min_length=1, max_length=253)]


class EnvVar(Model):
    """An environment variable: a value, or a reference to one."""

    name: Annotated[str, Field(min_length=1)]
    value: str | None = None
    value_from: Manifest | None = None


class Resources(Model):
    """A container's or a PVC's requests and limits."""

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
    """A container's mount of a volume."""

    name: str
    mount_path: str
    sub_path: str | None = None


class PvcSource(OpenModel):
    """A volume's reference to a PVC."""

    claim_name: str


class Volume(OpenModel):
    """A pod's volume."""

    name: str
    persistent_volume_claim: PvcSource | None = None


class Container(OpenModel):
    """A container or an init container."""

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
    """A pod's toleration of a node's taint."""

    key: str | None = None


class PodAffinity(OpenModel):
    """A pod's affinity or anti-affinity to other pods."""

    required_during_scheduling_ignored_during_execution: list[Manifest] | None = None
    preferred_during_scheduling_ignored_during_execution: list[Manifest] | None = None


class Affinity(OpenModel):
    """A pod's scheduling constraints."""

    node_affinity: Manifest | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class PodSpec(OpenModel):
    """The spec of a step's pods."""

    containers: Annotated[list[Container], Field(min_length=1)]
    init_containers: list[Container] | None = None
    volumes: list[Volume] | None = None
    restart_policy: Literal["Never", "OnFailure"] | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Toleration] | None = None
    affinity: Affinity | None = None
    security_context: Manifest | None = None


class Template(Model, Generic[M]):
    """The template of a pod, a Job or a JobSet."""

    metadata: Metadata | None = None
    spec: M


class JobSpec(OpenModel):
    """The spec of a step's Jobs."""

    template: Template[PodSpec]
    parallelism: Annotated[int, Field(ge=0)] | None = None
    completions: Annotated[int, Field(ge=0)] | None = None
    backoff_limit: Annotated[int, Field(ge=0)] | None = None
    completion_mode: Literal["Indexed", "NonIndexed"] | None = None


class PvcSpec(OpenModel):
    """The spec of a PVC."""

    access_modes: list[str] | None = None
    resources: Resources | None = None


class PvcMetadata(Metadata):
    """The metadata of a PVC template, which needs a name."""

    name: str


class PvcTemplate(OpenModel):
    """The template of a PVC."""

    metadata: PvcMetadata
    spec: PvcSpec
