"""Follows a job to its end, and shows it on a board."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator

from shunter.api.redaction import redact_text, secret_values, secrets_in
from shunter.api.status import Reason
from shunter.backends.base import Backend, BackendError, NotFound, Pod, StoredJob
from shunter.cli.board import Board
from shunter.cli.figures import history_of, training_figures
from shunter.cli.summary import step_state
from shunter.protocol.history import History
from shunter.protocol.logs import (
    ERROR_PREFIX,
    LAUNCHER_REPORT,
    Progress,
    message_of,
    parse_progress,
)

_POLL_SECONDS, _HISTORY_SECONDS = 0.5, 2
_OUTAGE_SECONDS = 120
_SILENCE_SECONDS = 15
_ROUTINE = (None, Reason.STEP_STARTING, Reason.STEP_RUNNING)


class Follower:
    def __init__(self, backend: Backend, board: Board, uid: str) -> None:
        self._backend, self._board, self.uid = backend, board, uid
        self._lines: queue.Queue[tuple[str, str]] = queue.Queue(10_000)
        self._readers: dict[str, threading.Thread] = {}
        self._said: str | None = None
        self._started = time.monotonic()
        self._history, self._history_due = History(), 0.0
        self._with_progress: set[str] = set()
        self._reported: Progress | None = None

    def follow(self, name: str, stopped: Callable[[], bool]) -> StoredJob:
        for job in self._looks(name, stopped):
            if stopped():
                return job
            self._show_lines(until=time.monotonic() + 0.1 if job.status.ending else 0)
            self._show_status(job)
            self._show_figures(job)
            if job.status.ending:
                break
            self._show_lines(until=time.monotonic() + _POLL_SECONDS)
        patience = time.monotonic() + 5
        while any(r.is_alive() for r in self._readers.values()) and time.monotonic() < patience:
            self._show_lines(until=time.monotonic() + 0.05)
        self._show_lines(until=0)
        return job

    def _looks(self, name: str, stopped: Callable[[], bool]) -> Iterator[StoredJob]:
        last_answer = time.monotonic()
        while True:
            try:
                job = self._backend.job(name)
                if job.uid != self.uid:
                    raise NotFound("", f'job "{name}" was replaced by another of that name')
                self._read_new_pods(job)
            except BackendError:
                if stopped() or time.monotonic() - last_answer > _OUTAGE_SECONDS:
                    raise
                time.sleep(_POLL_SECONDS)
                continue
            yield job
            last_answer = time.monotonic()

    def _read_new_pods(self, job: StoredJob) -> None:
        for pod in self._backend.pods(job):
            state = pod.state
            first = not state.index and not state.job_index
            if first and state.phase != "Pending" and state.name not in self._readers:
                reader = threading.Thread(target=self._read, args=(job, pod), daemon=True)
                self._readers[state.name] = reader
                reader.start()

    def _read(self, job: StoredJob, pod: Pod) -> None:
        """Leaves out what a failure prints: the status has its cause, and `logs` the rest."""
        in_traceback, secrets = False, [*secrets_in(job.body), *secret_values(os.environ)]
        with contextlib.suppress(BackendError, OSError):
            for written in self._backend.logs(job, pod, follow=True):
                line = message_of(written.rpartition("\r")[2])
                if ERROR_PREFIX in line or LAUNCHER_REPORT.match(line):
                    return
                body = line.partition("]: ")[2] if line.startswith("[rank") else line
                in_traceback = body.startswith("Traceback (") or (in_traceback and body[:1] == " ")
                if not in_traceback:
                    self._lines.put((pod.state.step, redact_text(line, secrets)))

    def _show_lines(self, until: float) -> None:
        with contextlib.suppress(queue.Empty):
            for _ in range(self._lines.maxsize):
                step, line = self._lines.get(timeout=max(0, until - time.monotonic()))
                if progress := parse_progress(line):
                    self._with_progress.add(step)
                    self._board.set_progress(step, progress)
                else:
                    self._board.say(f"{step}: {line}")

    def _show_status(self, job: StoredJob) -> None:
        status = job.status
        for step in status.jobs_status or []:
            self._board.set_state(step.name, step_state(job, step))
        news = None if status.ending or status.reason in _ROUTINE else status.message
        if not status.phase and time.monotonic() - self._started > _SILENCE_SECONDS:
            news = "nothing has picked the job up yet; is Shunter's operator running?"
        if news and news != self._said:
            self._board.say(news)
        self._said = news

    def _show_figures(self, job: StoredJob) -> None:
        status, can_draw = job.status, self._board.can_draw
        report = status.trainer_status
        if report and can_draw and (status.ending or time.monotonic() >= self._history_due):
            self._history = history_of(self._backend, job)
            self._history_due = time.monotonic() + _HISTORY_SECONDS
        figures = training_figures(status, self._history, drawn=can_draw)
        is_waiting = not status.ending and status.reason != Reason.STEP_RUNNING
        waiting = {"Waiting": status.message} if is_waiting and status.message else {}
        self._board.set_figures(figures | waiting)
        # A job's own code may report its progress without printing it.
        if report and report.progress_percentage is not None and "node" not in self._with_progress:
            note = ", ".join(f"{metric.name} {metric.value}" for metric in report.metrics or [])
            progress = Progress(report.progress_percentage, 100, "%", note)
            if progress != self._reported:
                self._board.set_progress("node", progress)
            self._reported = progress
