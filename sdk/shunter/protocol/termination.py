"""What the operator tells a trainer about recovery, and what a trainer reports as it ends."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field, ValidationError

# Grows with each restart and each resumption, so that a later trainer can shut an earlier one out.
ATTEMPT_VARIABLE = "SHUNTER_ATTEMPT"
RESTARTS_VARIABLE = "SHUNTER_RESTARTS"
STALL_VARIABLE = "SHUNTER_STALL_TIMEOUT"
MIRROR_VARIABLE = "SHUNTER_CHECKPOINTS_TO"
RESUME_VARIABLE = "SHUNTER_RESUME_FROM"
REPORT_VARIABLE = "SHUNTER_REPORT"
COMMAND_VARIABLE = "SHUNTER_RESUME_COMMAND"
LOST_NODE_SECONDS = 30


def resume_command(name: str, namespace: str | None) -> str:
    """Without a namespace, for a local run."""
    return f"shunter resume {name} {f'-n {namespace}' if namespace else '--local'}"


class ErrorKind(StrEnum):
    """Why a rank ended. Of several ranks' troubles, the earliest in this list is the cause."""

    LASTING = "lasting"
    """It would come again: bad settings, a loss that is not finite."""
    ERROR = "error"
    KILLED = "killed"
    STOPPED = "stopped"
    """By SIGTERM, to this rank or to a peer."""
    STALLED = "stalled"
    PEER_ERROR = "echo"
    """A peer went away."""


class Report(BaseModel):
    """A trainer pod's termination message. It is kept up to date, since SIGKILL gives no notice."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    shunter_report: int
    """The format's version."""
    step: int | None = Field(None, ge=0, lt=2**31)
    """The last that was finished."""
    stepped: bool = False
    """Whether this attempt finished any."""
    checkpoint: int | None = Field(None, ge=0, lt=2**31)
    lost_steps: int | None = Field(None, ge=0, lt=2**31)
    """Like the goodput: over all attempts, should this one end now."""
    goodput: float | None = Field(None, ge=0, le=1)
    first_held_out_loss: float | None = None
    last_held_out_loss: float | None = None
    """Of the model that the run began with, and of the one that it delivers. Set as it finishes.

    A first loss without a last one means that the last is not finite.
    """
    trouble: ErrorKind | None = None
    rank: int | None = None
    first_rank: int | None = None
    """Of the pod."""
    activity: str = ""
    """Such as `in step 12`."""
    message: str = ""


def read_report(text: str) -> Report | None:
    """None for any other termination message."""
    if not text.startswith("{"):
        return None
    try:
        return Report.model_validate_json(text)
    except ValidationError:
        return None
