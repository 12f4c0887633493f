"""python -m shunter_steps.telemetry.watchdog PID SIGNALS

Ends a rank that makes no progress, and keeps its report. It is a process of its own, because a
thread would stop with the rank. The rank's news come as lines of JSON, and a blank line is a sign
of life. SIGNALS is a pipe that has a byte for each signal that the rank gets.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any

from shunter_steps.core.report_file import update_report

DUMP_AND_DIE = signal.SIGUSR2
_TICK_SECONDS, _DUMP_SECONDS = 0.5, 10
_HEAD_START_SECONDS = 2  # for a rank that is itself the cause, over those that wait for it


class Watchdog:
    def __init__(self, pid: int, signals: int) -> None:
        self._pid, self._signals = pid, signals
        self._rank = int(os.environ.get("RANK", 0))
        self._news: dict[str, Any] = {"activity": "while starting", "limit": 3600, "patience": 10}
        self._unread = b""
        self._heard = self._written = time.monotonic()
        self._asked_to_stop: float | None = None

    def run(self) -> None:
        while self._listen():
            if time.monotonic() - self._written >= 1:
                self._write_progress()
            self._check()
        self._write_progress()
        if not self._news.get("ended"):
            self._report("stopped" if self._asked_to_stop else "killed", "")

    def _listen(self) -> bool:
        """False once the rank has gone. Its children may keep the pipe open."""
        ready = select.select([0, self._signals], [], [], _TICK_SECONDS)[0]
        if self._signals in ready and signal.SIGTERM in os.read(self._signals, 64):
            self._asked_to_stop = self._asked_to_stop or time.monotonic()
        if 0 not in ready:
            return os.getppid() == self._pid
        if not (chunk := os.read(0, 2**16)):
            return False
        self._heard = time.monotonic()
        self._asked_to_stop = self._asked_to_stop and self._heard
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        for line in filter(None, lines):
            self._news |= (news := json.loads(line))
            if news.get("urgent"):
                self._write_progress()
        return True

    def _check(self) -> None:
        now, limit = time.monotonic(), self._news["limit"]
        if self._asked_to_stop and now - self._asked_to_stop > self._news["patience"]:
            self._end("stopped", "it could not reach the end of a step, and saved nothing")
        elif (silence := now - self._heard) > limit and self._is_suspended():
            self._end("error", f"its process was stopped by a signal for {limit:.0f} s")
        elif silence > limit + _HEAD_START_SECONDS:
            fix = "see each rank's stack in its log, or raise shunter/stall-timeout"
            self._end("stalled", f"it made no progress for {limit:.0f} s; {fix}")

    def _is_suspended(self) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    def _end(self, trouble: str, message: str) -> None:
        self._write_progress()
        self._report(trouble, message)
        print(
            f"Ending rank {self._rank} {self._news['activity']}: {message}. Its stack:", flush=True
        )
        self._dump_collectives()
        with contextlib.suppress(ProcessLookupError):
            _signal_main_thread(self._pid, DUMP_AND_DIE)
            os.kill(self._pid, signal.SIGCONT)
            for _ in range(50):
                time.sleep(0.1)
                if os.getppid() != self._pid:
                    sys.exit()
            os.kill(self._pid, signal.SIGKILL)
        sys.exit()

    def _dump_collectives(self) -> None:
        """PyTorch's flight recorder, if the job has it, writes its trace when this pipe is fed."""
        if prefix := os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE"):
            with contextlib.suppress(OSError):
                os.write(os.open(f"{prefix}{self._rank}.pipe", os.O_WRONLY | os.O_NONBLOCK), b"1")
                time.sleep(_DUMP_SECONDS)

    def _report(self, trouble: str, message: str) -> None:
        activity = self._news["activity"]
        update_report(trouble=trouble, rank=self._rank, activity=activity, message=message)

    def _write_progress(self) -> None:
        self._written = time.monotonic()
        if not (progress := self._news.get("progress")):
            return
        held = time.time() - self._news["held_since"]
        goodput = round(min(1.0, self._news["kept_seconds"] / held), 4)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            update_report(**progress | self._news["hidden"], goodput=goodput, first_rank=self._rank)
        if ledger := self._news.get("ledger"):
            with contextlib.suppress(OSError):  # a later attempt has taken the folder
                draft = Path(ledger).with_suffix(".partial")
                draft.write_text(json.dumps({**progress, "held_seconds": held}))
                draft.replace(ledger)


def _signal_main_thread(pid: int, number: int) -> None:
    """If another thread took the signal, the main one would run on while its stack was read."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, int(number))
    else:
        os.kill(pid, number)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Watchdog(int(sys.argv[1]), int(sys.argv[2])).run()
