"""Starts and ends one process for each tracker that the job's variables ask for."""

import contextlib
import os
import subprocess
import sys
import time
from enum import StrEnum

from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace
from shunter_steps.telemetry.trackers.run import TrackedRun

_EXPORTERS_SECONDS = 600
# The job's own values come first.
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_FINISH_TIMEOUT": "300",
    "WANDB_INIT_TIMEOUT": "30",
}
_running: list[subprocess.Popen[bytes]] = []


class Tracker(StrEnum):
    MLFLOW = "MLflow"
    WANDB = "Weights & Biases"


class Outcome(StrEnum):
    """In MLflow's words."""

    FINISHED = "FINISHED"
    STOPPED = "KILLED"
    FAILED = "FAILED"


def wanted_trackers() -> list[Tracker]:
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
            stderr=subprocess.DEVNULL,  # what the libraries say there is not searched for keys
            bufsize=0,
            start_new_session=True,
        )
        _running.append(process)


def end_senders(outcome: Outcome, seconds: float) -> None:
    """Waits no longer than that. What is still unsent is left to whoever comes next."""
    deadline = time.monotonic() + seconds
    for process in _running:
        with contextlib.suppress(OSError):
            assert process.stdin
            process.stdin.write(f"{outcome} {seconds}\n".encode())
    while _running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            _running.pop().wait(max(0, deadline - time.monotonic()))


def send_the_rest(workspace: Workspace) -> None:
    """For the exporter, which holds no accelerator while it waits."""
    try:
        if wanted_trackers() and TrackedRun.of(workspace):
            start_senders(workspace)
            end_senders(Outcome.FINISHED, _EXPORTERS_SECONDS)
    except Exception as error:
        log.warning("Warning: the trackers are behind: %s", error)
