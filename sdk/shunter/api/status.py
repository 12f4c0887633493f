"""A TrainJob's status. It is also the operator's only memory."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from shunter.api.base import Model, keyed_by

Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Outcome = Literal["succeeded", "failed", "stopped"]


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Phase(StrEnum):
    PENDING = "Pending"
    INITIALIZING = "Initializing"
    PREPARING = "Preparing"
    TRAINING = "Training"
    EXPORTING = "Exporting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    COMPLETE = "Complete"
    FAILED = "Failed"
    DELETED = "Deleted"
    """Never stored. The clients show it for a job whose PVC has outlived it."""


class Reason(StrEnum):
    """Programs may depend on these. Messages may change."""

    STEP_STARTING = "StepStarting"
    STEP_RUNNING = "StepRunning"
    WAITING_FOR_RUNTIME = "WaitingForRuntime"
    WAITING_FOR_CLAIM = "WaitingForClaim"
    WAITING_FOR_SECRET = "WaitingForSecret"
    WAITING_FOR_IMAGE = "WaitingForImage"
    WAITING_FOR_NODE = "WaitingForNode"
    WAITING_FOR_POD = "WaitingForPod"
    WAITING_FOR_NAME = "WaitingForName"
    CREATION_REFUSED = "TrainJobResourcesCreationFailed"
    CONTAINER_RESTARTING = "ContainerRestarting"
    RESTARTING = "Restarting"
    BACKING_OFF = "BackingOff"
    SUSPENDED = "Suspended"
    RESUMED = "Resumed"
    ALL_JOBS_COMPLETED = "AllJobsCompleted"
    FAILED_JOBS = "FailedJobs"
    REACHED_MAX_RESTARTS = "ReachedMaxRestarts"
    FAILED_BY_POLICY = "FailJobSetFailurePolicyAction"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    NOT_SUPPORTED = "TrainingRuntimeNotSupported"
    INVALID = "InvalidSpec"
    OPERATOR_ERROR = "OperatorError"
    CLAIM_LOST = "ClaimLost"
    INTERRUPTED = "Interrupted"
    DAMAGED = "Damaged"


class Contents(StrEnum):
    """What a job's PVC may hold."""

    INPUTS = "Inputs"
    """Only what can be downloaded or prepared again."""
    CHECKPOINTS = "Checkpoints"
    """The checkpoints or results of one of Shunter's engines."""
    FILES = "Files"
    """Whatever the user's own code wrote."""


class StatusModel(Model):
    """Shunter builds these itself, and reads past whatever another release has added."""

    model_config = ConfigDict(extra="ignore", strict=False, validate_by_name=True)

    @classmethod
    def _refuses(cls, key: str, known: object) -> bool:
        return False


class Condition(StatusModel):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: Timestamp
    observed_generation: int | None = None


class StepStatus(StatusModel):
    """Counts Jobs, not pods."""

    name: str
    ready: int = 0
    succeeded: int = 0
    failed: int = 0
    active: int = 0
    suspended: int = 0


class ClaimChoice(StatusModel):
    """The claim that serves as the job's `initializer` volume."""

    name: str
    folder: str | None = Field(None, description="The job's folder, on a claim that jobs share.")
    created: bool = Field(False, description="Whether Shunter creates the claim for this job.")
    single_node: bool = Field(False, description="Whether only one machine can mount it.")
    uid: str | None = Field(None, description="The PVC's, so that its loss is noticed.")
    contents: str | None = Field(None, description="Inputs, Checkpoints or Files.")
    keep: bool | None = Field(None, description="The runtime's shunter/keep-claim.")


class LastFailure(StatusModel):
    time: Timestamp
    in_a_row: int = Field(0, description="Failures since a training step last succeeded.")
    signature: str | None = Field(None, description="Equal for the same error at the same step.")


class Metric(StatusModel):
    name: str
    value: str


class TrainerStatus(StatusModel):
    """Progress, as a trainer last reported it."""

    last_updated_time: Timestamp | None = None
    progress_percentage: int | None = None
    estimated_remaining_seconds: int | None = None
    metrics: list[Metric] | None = None

    def metric(self, name: str) -> str | None:
        """Ours are `step`, `steps`, `loss`, `held_out_loss`, `lr` and `tokens_per_second`."""
        return next((metric.value for metric in self.metrics or [] if metric.name == name), None)


class StepSpan(StatusModel):
    """One run of a step."""

    step: str
    attempt: int = 0
    started: Timestamp
    ended: Timestamp | None = None
    outcome: Outcome | None = None
    cached: bool | None = None


class RestartRecord(StatusModel):
    time: Timestamp
    checkpoint: int | None = None
    message: str = ""


class TrainJobStatus(StatusModel):
    phase: str | None = None
    reason: str | None = None
    message: str | None = None
    warning: str | None = Field(None, description="A doubt about the trained model.")
    restarts: int | None = None
    counted_restarts: int | None = Field(None, description="Restarts that spend maxRestarts.")
    resumes: int | None = Field(None, description="How often a suspension has ended.")
    last_failure: LastFailure | None = None
    checkpoint: int | None = Field(None, description="The step of the last checkpoint.")
    lost_steps: int | None = Field(None, description="Steps that were trained and not kept.")
    goodput: float | None = Field(None, description="Time in kept steps over time on devices.")
    conditions: list[Condition] | None = Field(None, json_schema_extra=keyed_by("type"))
    jobs_status: list[StepStatus] | None = Field(None, json_schema_extra=keyed_by("name"))
    trainer_status: TrainerStatus | None = None
    time_left: str | None = Field(None, description="The trainer's estimate, while it runs.")
    spans: list[StepSpan] | None = Field(None, description="When each step ran.")
    restart_log: list[RestartRecord] | None = Field(None, description="The latest restarts.")
    claim: ClaimChoice | None = None
    export_to: str | None = Field(None, description="Where the exporter sends the results.")
    finished_jobs: list[str] | None = Field(None, description="Jobs that never run again.")
    resume_time: Timestamp | None = Field(None, description="The deadline counts from here.")
    cleanup_time: Timestamp | None = Field(None, description="When finished Jobs are deleted.")

    def condition(self, kind: str) -> Condition | None:
        return next(
            (c for c in self.conditions or [] if (c.type, c.status) == (kind, "True")), None
        )

    @property
    def is_training(self) -> bool:
        return self.phase in (Phase.TRAINING, Phase.RUNNING)

    @property
    def ending(self) -> Condition | None:
        return self.condition(Phase.FAILED) or self.condition(Phase.COMPLETE)
