"""A sender process: follows metrics.jsonl, and sends one tracker the steps that it lacks.

Usage: python -m shunter_steps.telemetry.trackers MLFLOW|WANDB

A line on stdin gives the run's outcome and the timeout for a last try.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import IO, Protocol

from shunter.api.redaction import redact_text, secret_values
from shunter.protocol.termination import ATTEMPT_VARIABLE
from shunter_steps.core.fence import AttemptDirectory, Superseded
from shunter_steps.core.step import exit_now, log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.telemetry.trackers.senders import Outcome, TrackedRun, Tracker

_POLL_SECONDS, _MAX_BACKOFF, _FINAL_TIMEOUT = 2, 60, 3
_BATCH = 50  # steps; MLflow takes 1,000 values in a request


class Destination(Protocol):
    """An open run in a tracker."""

    location: str
    sent: int
    """The last step that the tracker had when the run was opened."""

    def send(self, steps: Sequence[tuple[int, Mapping[str, float]]]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


class Sender:
    """Sends metrics to a tracker, and retries with backoff during an outage."""

    def __init__(self, tracker: Tracker, workspace: Workspace) -> None:
        self._tracker, self._workspace = tracker, workspace
        self._ended, self._outcome = threading.Event(), Outcome.FAILED
        self._warned: set[str] = set()

    def run(self) -> None:
        stop = partial(self._end, Outcome.STOPPED, _FINAL_TIMEOUT)
        # In a thread, since the signal may come while this one holds the event's lock.
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop).start())
        threading.Thread(target=self._listen, daemon=True).start()
        pause = _POLL_SECONDS
        while True:
            is_last = self._ended.is_set()
            try:
                return self._send_until_the_end()
            except Superseded:
                return None
            except ImportError as error:
                fix = 'install Shunter with its extra, as in pip install ".[trackers]"'
                return self._warn(f"{self._tracker} gets nothing ({error}); {fix}")
            except Exception as error:
                safe = redact_text(str(error), secret_values(os.environ))  # before truncating
                cause = " ".join(safe.split())[:500]
                self._warn(f"{self._tracker} is behind, and the job continues: {cause}", error)
            if is_last:
                return None
            self._ended.wait(pause := min(2 * pause, _MAX_BACKOFF))

    def _send_until_the_end(self) -> None:
        destination = self._open()
        self._warned.clear()
        log.info("%s: %s", self._tracker, destination.location)
        with self._workspace.metrics.open("rb") as file:
            while True:
                is_last = self._ended.is_set()
                if attempt := os.environ.get(ATTEMPT_VARIABLE):
                    AttemptDirectory(self._workspace.checkpoints, int(attempt)).check()
                steps = _steps_after(destination.sent, file)
                while batch := list(islice(steps, _BATCH)):
                    destination.send(batch)
                if is_last:
                    return destination.close(self._outcome)
                self._ended.wait(_POLL_SECONDS)

    def _open(self) -> Destination:
        run = TrackedRun.of(self._workspace)
        assert run
        if self._tracker is Tracker.MLFLOW:
            from shunter_steps.telemetry.trackers.to_mlflow import MlflowRun

            return MlflowRun(run)
        from shunter_steps.telemetry.trackers.to_wandb import WandbRun

        return WandbRun(run, self._workspace)

    def _listen(self) -> None:
        # No line at all means that the trainer was killed.
        outcome, seconds = os.read(0, 100).decode().split() or (Outcome.FAILED, _FINAL_TIMEOUT)
        self._end(Outcome(outcome), float(seconds) or _FINAL_TIMEOUT)

    def _end(self, outcome: Outcome, seconds: float) -> None:
        if not self._ended.is_set():
            self._outcome = outcome
            self._ended.set()
            threading.Timer(seconds, exit_now, [0]).start()  # even if a library is blocked

    def _warn(self, text: str, error: Exception | None = None) -> None:
        """Log a warning, once for each type of error during an outage."""
        if type(error).__name__ not in self._warned:
            self._warned.add(type(error).__name__)
            log.warning("Warning: %s", text)


def _steps_after(sent: int, file: IO[bytes]) -> Iterator[tuple[int, dict[str, float]]]:
    while (text := file.readline()).endswith(b"\n"):
        line = json.loads(text)
        group = "synthetic/" if line.pop("synthetic", False) else ""
        if (step := line.pop("step")) > sent:
            yield step, {group + k: v for k, v in line.items() if isinstance(v, int | float)}
    file.seek(-len(text), os.SEEK_CUR)  # that line is not complete yet


if __name__ == "__main__":
    os.nice(5)
    run_step(Sender(Tracker[sys.argv[1]], Workspace.from_environment()).run)
