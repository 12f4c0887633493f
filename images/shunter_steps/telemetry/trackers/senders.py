"""Identifies a job's run in the experiment trackers, and starts a sender process for each."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

from shunter.api.redaction import redact_text, secret_values
from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.objectives import parse_settings
from shunter.training.settings import split_entries
from shunter.training.topology import Topology
from shunter_steps.core.fence import ATTEMPTS
from shunter_steps.core.step import job_name, log
from shunter_steps.core.workspace import Workspace, read_record, write_record

_RECORD = "tracking.json"
_EXPORTER_TIMEOUT = 600
# The job's environment overrides these.
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_FINISH_TIMEOUT": "300",
    "WANDB_INIT_TIMEOUT": "30",
}
_running: list[subprocess.Popen[bytes]] = []


def tracking_directory(workspace: Workspace) -> Path:
    """Return a directory under attempts/, which `prepare` clears when another job gets the PVC."""
    return workspace.checkpoints / ATTEMPTS / "trackers"


@dataclass(frozen=True)
class TrackedRun:
    """The tracker run that all attempts of a job, and the jobs that resume it, report to."""

    id: str
    name: str
    from_step: int
    """The step of the checkpoint from which this job started."""
    entries: list[str]

    @classmethod
    def of(cls, workspace: Workspace, checkpoint: Path | None = None) -> "TrackedRun | None":
        """Read the job's run, or the run that a checkpoint belongs to."""
        path = (checkpoint or tracking_directory(workspace)) / _RECORD
        return cls(**read_record(path, "the trainer")) if path.exists() else None

    @classmethod
    def join(cls, workspace: Workspace, checkpoint: Path | None, step: int) -> "TrackedRun":
        """Return the job's run. A new job continues the checkpoint's run, or starts one."""
        if run := cls.of(workspace):
            return run
        earlier = cls.of(workspace, checkpoint) if checkpoint else None
        secrets = secret_values(os.environ)
        given = (word for word in sys.argv[1:] if "=" in word and not word.startswith("-"))
        run = cls(
            id=earlier.id if earlier else uuid.uuid4().hex[:16],
            name=earlier.name if earlier else job_name() or "shunter",
            from_step=step,
            entries=[redact_text(word, secrets) for word in given],
        )
        tracking_directory(workspace).mkdir(parents=True, exist_ok=True)
        run.save_in(tracking_directory(workspace))
        return run

    def save_in(self, directory: Path) -> None:
        write_record(directory / _RECORD, asdict(self))

    def parameters(self) -> dict[str, object]:
        engine = Topology.from_environment().engine
        if engine == TorchtuneSpec.name:  # its config has its own keys and defaults
            return {"engine": engine, **split_entries(self.entries, "trainer.args")}
        values = parse_settings(self.entries).model_dump(by_alias=True, mode="json")
        return {"engine": engine} | {k: v for k, v in values.items() if v is not None}


class Tracker(StrEnum):
    """A supported experiment tracker."""

    MLFLOW = "MLflow"
    WANDB = "Weights & Biases"


class Outcome(StrEnum):
    """How a run ended. The values are MLflow's run statuses."""

    FINISHED = "FINISHED"
    STOPPED = "KILLED"
    FAILED = "FAILED"


def wanted_trackers() -> list[Tracker]:
    """Return the trackers that their own environment variables turn on."""
    get = os.environ.get
    is_off = get("WANDB_MODE") == "disabled" or get("WANDB_DISABLED", "").lower() in ("1", "true")
    wanted = {
        Tracker.MLFLOW: get("MLFLOW_TRACKING_URI"),
        Tracker.WANDB: not is_off
        and any(map(get, ("WANDB_PROJECT", "WANDB_API_KEY", "WANDB_MODE"))),
    }
    return [tracker for tracker, is_on in wanted.items() if is_on]


def start_senders(workspace: Workspace) -> None:
    for tracker in wanted_trackers():
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shunter_steps.telemetry.trackers", tracker.name],
            env=_DEFAULTS | os.environ | {"SHUNTER_WORKSPACE": str(workspace.root)},
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # the libraries may print API keys there
            bufsize=0,
            start_new_session=True,
        )
        _running.append(process)


def end_senders(outcome: Outcome, seconds: float) -> None:
    """Stop the senders within `seconds`. The next attempt or the exporter sends what remains."""
    deadline = time.monotonic() + seconds
    for process in _running:
        with contextlib.suppress(OSError):
            assert process.stdin
            process.stdin.write(f"{outcome} {seconds}\n".encode())
    while _running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            _running.pop().wait(max(0, deadline - time.monotonic()))


def send_remaining_metrics(workspace: Workspace) -> None:
    """Send the remaining metrics. The exporter does this, as it holds no accelerator."""
    try:
        if wanted_trackers() and TrackedRun.of(workspace):
            start_senders(workspace)
            end_senders(Outcome.FINISHED, _EXPORTER_TIMEOUT)
    except Exception as error:
        log.warning("Warning: the trackers are behind: %s", error)
