"""One try at a training run, as each rank of any engine sees it."""

import json
import math
import os
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from enum import IntEnum
from pathlib import Path
from typing import Any, Protocol

from shunter.protocol.termination import ATTEMPT_VARIABLE
from shunter.training.memory import Workload
from shunter_steps.checkpoint.checkpoints import EARLIER, METRICS, Checkpoint, folder_name
from shunter_steps.checkpoint.fingerprint import check_same, identity_of
from shunter_steps.checkpoint.goodput import Account, Balance
from shunter_steps.checkpoint.manager import CheckpointManager, Peers
from shunter_steps.checkpoint.mirror import mirroring
from shunter_steps.checkpoint.settings_history import (
    SettingsHistory,
    check_steps_left,
    loop_settings,
)
from shunter_steps.checkpoint.trained_weights import finish_trained, is_trained
from shunter_steps.core.checksums import seal_weights
from shunter_steps.core.fence import AttemptFolder
from shunter_steps.core.step import explain, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.telemetry.heartbeat import STARTING, heartbeat
from shunter_steps.telemetry.metrics import MetricsLog, StepMetrics
from shunter_steps.telemetry.progress import Reporter
from shunter_steps.telemetry.speed import speed_figures
from shunter_steps.telemetry.transport import nccl_transport
from shunter_steps.trainer.process import Stopped, report_held_out_losses, stop_at_once

__all__ = ["Attempt", "Due", "Peers", "StepMetrics", "Stopped"]
_START = "start.json"
_SHORTEST_STEP_LIMIT = 600


class Due(IntEnum):
    """What every rank does after a step."""

    NOTHING = 0
    SAVE = 1
    STOP = 2
    """Save, then raise Stopped."""


class Course(Protocol):
    @property
    def steps(self) -> int: ...


class Attempt:
    """Every rank makes every call. Only `publish` and `abandon` may come from another thread."""

    start: Checkpoint | None

    def __init__(self, workspace: Workspace, workload: Workload, steps: int, peers: Peers) -> None:
        self._workspace, self._workload, self._steps = workspace, workload, steps
        self._settings, self._is_first = workload.settings, peers.rank == 0
        self._own = AttemptFolder(workspace.checkpoints, int(os.environ.get(ATTEMPT_VARIABLE, 0)))
        self._peers, self._shelf = peers, CheckpointManager(workspace.checkpoints, self._own)
        self._staged: dict[int, Balance] = {}
        self._asked_to_stop, self._slowest = False, 0.0
        self._saving_since: float | None = None
        self._transport: dict[str, str] | None = None
        self._reporter = Reporter(steps, self._is_first, workload.topology.on_gpus)

    @classmethod
    @contextmanager
    def begin(
        cls,
        workspace: Workspace,
        workload: Workload,
        order: Course,
        peers: Peers,
        settings: Mapping[str, Any] | None = None,
    ) -> Iterator["Attempt"]:
        """`settings` shape an update, for an engine that has other keys than the loop."""
        attempt = cls(workspace, workload, order.steps, peers)
        with ExitStack() as stack:
            ledger = attempt._own.take_over() if peers.rank == 0 else {}
            attempt.start = attempt._shelf.newest_whole(peers, ledger.get("checkpoint"))
            if peers.rank == 0:
                attempt._open(ledger, settings or loop_settings(workload))
                mirror = stack.enter_context(mirroring(workspace, finishing=False))
            peers.barrier()
            attempt._join()
            stack.enter_context(attempt._reporter.running())
            if workload.settings.saves_checkpoints:
                before = signal.signal(signal.SIGTERM, attempt._ask_to_stop)
                stack.callback(signal.signal, signal.SIGTERM, before)
            try:
                yield attempt
            except Stopped:
                if peers.rank == 0:
                    mirror.finish()
                peers.barrier()  # torchrun would end the first rank along with any other
                raise Stopped(f"it got SIGTERM, and {attempt._last_words()}") from None
            except OSError:
                attempt._own.check()
                raise

    @property
    def first_step(self) -> int:
        return self.start.step + 1 if self.start else 1

    def record(self, figures: StepMetrics | Mapping[str, Any]) -> None:
        line = asdict(figures) if isinstance(figures, StepMetrics) else figures
        self.add_metrics(line)
        self.count_step(line["step"], line["seconds"])

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        if self._is_first:
            self._metrics.add(line)
            self._reporter.record(line)

    def count_step(self, step: int, seconds: float) -> None:
        """With `add_metrics`, in place of `record` where not every step has metrics."""
        if self._transport is None:
            self._transport = nccl_transport()
        self._now.step = step
        self._now.kept_seconds += seconds
        self._slowest = max(self._slowest, seconds)
        self._account.announce()
        self.carry_on()

    def due(self) -> Due:
        """A collective, since the ranks may differ in what they see."""
        wanted = Due.SAVE if self._is_first and self._is_time_to_save() else Due.NOTHING
        due = Due(self._peers.largest(Due.STOP if self._asked_to_stop else wanted))
        if due is not Due.SAVE:
            return due
        self.expect_a_save()  # making room reads the newest checkpoint
        if not self._peers.largest(int(self._is_first and not self.has_room())):
            return due
        self._last_save = time.monotonic()
        self.carry_on()
        return Due.NOTHING

    def has_room(self) -> bool:
        """For a checkpoint beside the results. While one is being written, nobody can tell."""
        room = self._workload.checkpoint + self._workload.results
        if self._staged or self._shelf.make_room(room):
            return True
        fix = "free some space or raise shunter/storage-size"
        log.warning("Warning: could not save step %d: the volume is full; %s", self._now.step, fix)
        return False

    def _is_time_to_save(self) -> bool:
        step, settings = self._now.step, self._settings
        if settings.save_every_n_steps:
            return not step % settings.save_every_n_steps
        if self._staged:  # the timer starts when that save ends, however long it takes
            return False
        is_time = time.monotonic() - self._last_save >= settings.save_every_n_seconds
        return is_time and step < self._steps and settings.saves_checkpoints

    def expect_a_save(self) -> None:
        """From here to `carry_on` or `record`, the limit for a stall is that of a save."""
        self._saving_since = self._saving_since or time.monotonic()
        limit = heartbeat.limits.save
        heartbeat.expect(f"while saving step {self._now.step}", limit, patience=limit)

    def stage(self, step: int) -> Path:
        """The folder for a checkpoint of the step just recorded. Nobody sees it yet."""
        self._now.step = step  # an engine may record only every so many
        self.expect_a_save()
        self._staged[step] = self._account.balance()
        (folder := self._own.path / folder_name(step)).mkdir(exist_ok=True)
        return folder

    def carry_on(self) -> None:
        """Training goes on, perhaps while the checkpoint is written."""
        if self._saving_since:
            self._now.saving_seconds += time.monotonic() - self._saving_since
            self._saving_since = None
        limit = heartbeat.limits.step or max(_SHORTEST_STEP_LIMIT, 10 * self._slowest)
        limit = limit if self._account.has_stepped else heartbeat.limits.start
        heartbeat.expect(f"in step {self._now.step + 1}", limit, patience=10 + 3 * self._slowest)

    def publish(self, step: int) -> None:
        """Once every rank's files are in the staged folder."""
        if self._is_first:
            folder, fields = self._own.path / folder_name(step), asdict(self._staged[step])
            fields |= {"identity": self._identity, "settings_history": self._history.until(step)}
            try:
                self._metrics.copy_until(step, folder / METRICS)
                self._shelf.add(folder, fields, self._settings.keep_last_n_checkpoints)
            except OSError as error:
                return self.abandon(step, error)
            log.info("Saved the checkpoint of step %d", step)
        self._last_save = time.monotonic()
        self._account.saved = self._staged.pop(step)
        return self._account.announce(urgent=True)

    def abandon(self, step: int, error: Exception | None) -> None:
        """A rank could not write its files. Training goes on, on the last good checkpoint."""
        self._own.check()
        if error:
            log.warning("Warning: could not save step %d: %s", step, explain(error))
        if self._is_first:
            shutil.rmtree(self._own.path / folder_name(step), ignore_errors=True)
        self._last_save = time.monotonic()
        del self._staged[step]

    @property
    def trained(self) -> Path:
        """The folder for the final weights."""
        self.expect_a_save()
        if self._is_first:
            self._shelf.make_room(self._workload.results)
        (folder := self._own.path / "trained").mkdir(exist_ok=True)
        return folder

    def finish(self, summary: Mapping[str, Any], peak_tflops: float | None = None) -> None:
        """Once every rank's weights are in `trained`. `peak_tflops` is for one process."""
        costs = self._account.close()
        if not self._is_first:
            return
        lines = self._metrics.lines()
        own = [line for line in lines if line["step"] >= self.first_step] or lines
        figures = costs | (self._transport or {})
        speed = speed_figures(own, self._workload, peak_tflops)
        (folder := self._own.path / "trained").mkdir(exist_ok=True)
        history = self._history.for_summary()
        summary = {**self._metrics.totals, **summary, **history, **speed, **figures}
        finish_trained(folder, {key: _if_finite(value) for key, value in summary.items()})
        seal_weights(folder)
        self._own.publish(folder, self._workspace.trained)
        report_held_out_losses(summary)
        self._shelf.make_room(self._workload.exported)
        self._reporter.finish()

    def _open(self, ledger: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        workspace, start = self._workspace, self.start
        self._identity = identity_of(workspace, self._workload)
        if start:
            fix = f"Go back to its settings, or remove {workspace.checkpoints}"
            check_same(start.record["identity"], self._identity, start.folder.name, fix)
            check_steps_left(start, self._workload, self._steps, settings)
        self._history = SettingsHistory(start, settings, self._steps)
        if changes := self._history.for_summary():
            log.info("Not all steps have this job's settings: %s", json.dumps(changes))
        if workspace.trained.exists() and not is_trained(workspace.trained):
            self._shelf.set_aside(workspace.trained, "its record is missing")
        self._own.discard(workspace.trained)
        opening = asdict(Balance.carried_over(start, ledger))
        (self._own.path / _START).write_text(json.dumps(opening))
        history = start.folder / METRICS if start else None
        self._metrics = MetricsLog(
            workspace, self._own.path, self._steps, history, self._settings.synthetic
        )
        if start:
            self._reporter.recall(start.folder / METRICS)
            log.info("Going on from the checkpoint of step %d", start.step)

    def _join(self) -> None:
        opening = Balance(**json.loads((self._own.path / _START).read_bytes()))
        ledger = self._own.ledger if self._is_first else None
        holds_earlier = any(self._workspace.root.glob(f"{EARLIER}*"))
        self._account = Account(opening, ledger, self._reporter, holds_earlier)
        self._now, self._last_save = self._account.now, time.monotonic()

    def _ask_to_stop(self, *_: object) -> None:
        if heartbeat.activity == STARTING:  # there is nothing new to save
            stop_at_once()
        self._asked_to_stop = True

    def _last_words(self) -> str:
        whole = self._account.saved.step == self._now.step
        return f"{'saved' if whole else 'could not save'} step {self._now.step}"


def _if_finite(value: object) -> object:
    """JSON has no NaN and no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
