"""Kubeflow Trainer's TrainingRuntime and ClusterTrainingRuntime, with JobSet's spec inside."""

from typing import Annotated, Literal

from pydantic import Field

from shunter.api.base import Manifest, Model, keyed_by
from shunter.api.core import JobSpec, PvcTemplate, Resource, Template
from shunter.api.trainjob import DNS_LABEL, MAX_NODES, ProcessCount, RuntimeKind

Label = Annotated[str, Field(pattern=DNS_LABEL, max_length=63)]


class EnvInjectionTarget(Model):
    """A step's containers that also get torchrun's variables."""

    job_name: str
    container_names: Annotated[list[str], Field(min_length=1, max_length=8)]


class EnvInjection(Model):
    """The containers besides the trainer's that get torchrun's variables."""

    targets: list[EnvInjectionTarget] | None = Field(None, max_length=16)


class TorchPolicy(Model):
    """The options of `mlPolicy.torch`."""

    env_injection: EnvInjection | None = None
    num_proc_per_node: ProcessCount | None = None
    elastic_policy: Manifest | None = None


class MLPolicy(Model):
    """A runtime's default node count, and its distributed framework."""

    num_nodes: int | None = Field(None, ge=0, le=MAX_NODES)
    torch: TorchPolicy | None = None
    # Each Framework reads its own. Planning refuses a key that has none.
    mpi: Manifest | None = None
    jax: Manifest | None = None
    xgboost: Manifest | None = None
    flux: Manifest | None = None


class Coscheduling(Model):
    """The options of the coscheduling plugin."""

    schedule_timeout_seconds: int = 60


class Volcano(Model):
    """The options of the Volcano scheduler."""

    network_topology: Manifest | None = None


class PodGroupPolicy(Model):
    """The gang scheduler for which a PodGroup is created."""

    coscheduling: Coscheduling | None = None
    volcano: Volcano | None = None


class Dependency(Model):
    """A step that must be Complete or Ready before another starts."""

    name: str
    status: Literal["Complete", "Ready"]


class ReplicatedJob(Model):
    """One step of a runtime: a Job template, and what it waits for."""

    name: Label
    template: Template[JobSpec]
    replicas: int = Field(1, ge=0, le=1000)
    group_name: Label = "default"
    depends_on: list[Dependency] | None = Field(
        None, max_length=5, json_schema_extra=keyed_by("name")
    )


class Network(Model):
    """The settings of the pods' hostnames and their headless Service."""

    enable_dns_hostnames: bool | None = Field(None, alias="enableDNSHostnames")
    publish_not_ready_addresses: bool | None = None
    subdomain: Label | None = None


class Coordinator(Model):
    """The pod whose hostname is published in a label on every Job and pod."""

    replicated_job: str
    job_index: int = Field(0, ge=0)
    pod_index: int = Field(0, ge=0)


class StartupPolicy(Model):
    """Whether the steps start together or in order."""

    startup_policy_order: Literal["AnyOrder", "InOrder"] = "AnyOrder"


class SuccessPolicy(Model):
    """The steps whose success completes the job."""

    operator: Literal["All", "Any"] = "All"
    target_replicated_jobs: list[str] | None = None


JobFailureReason = Literal[
    "BackoffLimitExceeded",
    "DeadlineExceeded",
    "FailedIndexes",
    "MaxFailedIndexesExceeded",
    "PodFailurePolicy",
]


class FailureRule(Model):
    """What to do about the failed Jobs that match."""

    name: str | None = Field(
        None, max_length=128, pattern="^([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)?$"
    )
    action: Literal[
        "FailJobSet",
        "RestartJobSet",
        "RestartJobSetAndIgnoreMaxRestarts",
        "RestartJob",
        "RestartJobAndIgnoreMaxRestarts",
    ]
    target_replicated_jobs: list[str] | None = None
    on_job_failure_reasons: list[JobFailureReason] | None = None
    on_job_failure_message_patterns: list[str] | None = None


class FailurePolicy(Model):
    """JobSet's rules for restarting or failing a job."""

    max_restarts: int = Field(0, ge=0)
    restart_strategy: Literal["Recreate", "BlockingRecreate", "InPlaceRestart"] = "Recreate"
    rules: list[FailureRule] | None = None


class RetentionPolicy(Model):
    """Whether PVCs are deleted with their job."""

    when_deleted: Literal["Delete", "Retain"] = "Delete"


class VolumeClaimPolicy(Model):
    """Templates of PVCs that are created for each job."""

    templates: list[PvcTemplate] | None = Field(None, max_length=50)
    retention_policy: RetentionPolicy | None = None


class JobSetSpec(Model):
    """JobSet's spec. Shunter implements it, and creates no JobSet."""

    replicated_jobs: list[ReplicatedJob] = Field(
        min_length=1, max_length=100, json_schema_extra=keyed_by("name")
    )
    network: Network | None = None
    coordinator: Coordinator | None = None
    startup_policy: StartupPolicy | None = None
    success_policy: SuccessPolicy | None = None
    failure_policy: FailurePolicy | None = None
    volume_claim_policies: list[VolumeClaimPolicy] | None = Field(None, max_length=50)
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=2**31 - 1)
    suspend: bool | None = None
    managed_by: str | None = None


class RuntimeSpec(Model):
    """A runtime's policies and steps."""

    ml_policy: MLPolicy | None = None
    pod_group_policy: PodGroupPolicy | None = None
    template: Template[JobSetSpec]


class Runtime(Resource):
    """A template for TrainJobs: their steps, containers and distributed framework."""

    kind: RuntimeKind
    spec: RuntimeSpec


class TrainingRuntime(Runtime):
    """A template for the TrainJobs of one namespace."""

    kind: Literal["TrainingRuntime"]


class ClusterTrainingRuntime(Runtime):
    """A template for the TrainJobs of every namespace."""

    kind: Literal["ClusterTrainingRuntime"]
