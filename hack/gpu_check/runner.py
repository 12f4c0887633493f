"""Runs each part in a process of its own, within a time limit."""

import faulthandler
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from hack.gpu_check.parts import MACHINE, NotRun, Part, Result, Status, expected_seconds
from hack.gpu_check.report import Report

# Importing these takes longer than most parts do, so the parts are forked from a server that has.
_PRELOADED = [
    *(f"hack.gpu_check.{name}" for name in ("machine", "correctness", "speed", "post_training")),
    *("peft", "transformers.models.llama.modeling_llama"),
]
_MOST_AT_ONCE = 6
_OVERRUN = 2
"""A part gets this many times its expected time, or all that the later parts can spare."""
_CLEAN_UP_SHARE = 0.06  # a slow disk takes 20 s to delete the unpacked wheels
_LOG, _RESULT = "log.txt", "result.pickle"
_LOG_LINES, _LOG_WIDTH = 80, 400


@dataclass(frozen=True)
class _Running:
    part: Part
    process: BaseProcess
    directory: Path
    started: float
    limit: float


class Runner:
    """Runs parts until the deadline, and gives each result to the report at once."""

    def __init__(self, report: Report, scratch: Path, deadline: float, profiles: Path | None):
        self._report, self._scratch, self._profiles = report, scratch, profiles
        self._deadline = deadline - _CLEAN_UP_SHARE * (deadline - time.monotonic())
        self._context: Any = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self._running: list[_Running] = []

    def run(self, parts: list[Part]) -> None:
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        # Starting a process waits for the server's imports, which only a signal can interrupt.
        try:
            signal.setitimer(signal.ITIMER_REAL, max(0.001, self._seconds_left))
            if self._run_machine():
                self._run_all(parts)
            else:
                for part in parts:
                    self._report.add(part.name, Result(Status.NOT_RUN, "machine did not pass"))
        except KeyboardInterrupt:
            pass  # the report already lists the other parts as out of time
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for running in list(self._running):
                self._finish(running)
            self._report.write()
            for child in psutil.Process().children(recursive=True):  # the server may be importing
                with suppress(psutil.NoSuchProcess):
                    child.kill()

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _run_machine(self) -> bool:
        """Run the first part. If a fork cannot, since an import started CUDA, spawn every part."""
        with suppress(EOFError, OSError):  # an import ended the server
            self._start(MACHINE, self._seconds_left / 4)
            self._wait_for(0)
        if self._report.results[MACHINE.name].status is not Status.PASSED:
            self._context = multiprocessing.get_context("spawn")
            self._start(MACHINE, self._seconds_left / 2)
            self._wait_for(0)
        return self._report.results[MACHINE.name].status is Status.PASSED

    def _run_all(self, parts: list[Part]) -> None:
        at_once = min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)
        for index, part in enumerate(parts):
            self._wait_for(at_once - 1 if part.shares_the_device else 0)
            spare = self._seconds_left - expected_seconds(parts[index + 1 :])
            self._start(part, max(spare, _OVERRUN * part.seconds))
        self._wait_for(0)

    def _start(self, part: Part, limit: float) -> None:
        directory = self._scratch / self._context.get_start_method() / part.name
        directory.mkdir(parents=True)
        limit = max(1, min(limit, self._seconds_left))
        arguments = (part, directory, self._profiles, limit)
        (process := self._context.Process(target=_run_part, args=arguments)).start()
        self._running.append(_Running(part, process, directory, time.monotonic(), limit))

    def _wait_for(self, most: int) -> None:
        """Wait until at most this many parts are running."""
        while len(self._running) > most:
            wait([running.process.sentinel for running in self._running], timeout=0.5)
            for running in list(self._running):
                is_late = time.monotonic() - running.started > running.limit
                if is_late or not running.process.is_alive():
                    self._finish(running)

    def _finish(self, running: _Running) -> None:
        process, code = running.process, running.process.exitcode
        assert process.pid
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers
        process.kill()
        process.join(5)  # the next part needs the device's memory
        seconds = time.monotonic() - running.started
        if (path := running.directory / _RESULT).exists():
            result: Result = pickle.loads(path.read_bytes())
        elif code is None:
            result = Result(Status.OUT_OF_TIME, f"stopped after {seconds:.0f} s; run it alone")
        else:
            result = Result(Status.FAILED, f"its process ended with exit code {code}")
        log = running.directory / _LOG
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        if result.status in (Status.PASSED, Status.NOT_RUN):
            lines = [line for line in lines if line.startswith("Warning: ")]
        result.log = "\n".join(line[:_LOG_WIDTH] for line in lines[-_LOG_LINES:])
        result.seconds = round(seconds, 1)
        self._report.add(running.part.name, result)
        self._running.remove(running)


def _run_part(part: Part, directory: Path, profiles: Path | None, limit: float) -> None:
    os.setsid()
    log = os.open(directory / _LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.95 * limit)  # shows where a late part was
    signal.alarm(round(limit) + 10)  # frees the GPU even if the runner is killed
    method = "fork" if multiprocessing.get_start_method() == "forkserver" else "spawn"
    multiprocessing.set_start_method("fork", force=True)  # or tqdm's lock leaks a semaphore
    try:
        from hack.gpu_check.context import Context
        from shunter_steps.core.step import start_step

        start_step(None)
        context = Context(part.name, directory, profiles, method)
        result = pkgutil.resolve_name(part.function)(context)
    except NotRun as reason:
        result = Result(Status.NOT_RUN, str(reason))
    except Exception as error:
        traceback.print_exc()
        result = Result(Status.FAILED, f"{type(error).__name__}: {error}".partition("\n")[0])
    (draft := directory / "result.partial").write_bytes(pickle.dumps(result))
    draft.replace(directory / _RESULT)
    sys.stdout.flush()
    os._exit(0)  # as a trainer does: Python's teardown can hang in the process group's threads
