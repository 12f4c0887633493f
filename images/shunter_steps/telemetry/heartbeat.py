"""A rank's line to its watchdog."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
from typing import Any

from shunter.api.annotations import StallLimits
from shunter.protocol.termination import STALL_VARIABLE
from shunter_steps.telemetry import watchdog

STARTING = "while starting"


class Heartbeat:
    """Silent until it is started, so that an engine's parts also work outside a trainer."""

    def __init__(self) -> None:
        self.limits = StallLimits()
        self.activity = STARTING
        self.checkpoint: int | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    @property
    def is_started(self) -> bool:
        return self._watchdog is not None

    def start(self) -> None:
        self.limits = StallLimits.of(os.environ.get(STALL_VARIABLE, ""))
        faulthandler.register(watchdog.DUMP_AND_DIE, sys.stdout, chain=True)
        # Python runs no handler while the rank is stuck in a collective, but it writes to this.
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", "-m", watchdog.__name__, str(os.getpid()), str(heard)],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[heard],
            start_new_session=True,
        )
        self.expect(self.activity, self.limits.start)

    def expect(self, activity: str, limit: float, patience: float = 10) -> None:
        """`limit` is the longest silence from now on, and `patience` the longest after SIGTERM."""
        self.activity = activity
        self.tell(activity=activity, limit=limit, patience=patience)

    def beat(self) -> None:
        """For long work within one activity."""
        self._write("")

    def tell(self, **news: Any) -> None:
        self.checkpoint = news.get("progress", {}).get("checkpoint", self.checkpoint)
        self._write(json.dumps(news))

    def end(self) -> None:
        """Returns once the report is written."""
        self.tell(ended=True)
        if self._watchdog:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._watchdog.communicate(timeout=5)
            self._watchdog = None

    def _write(self, line: str) -> None:
        if self._watchdog and self._watchdog.stdin:
            with contextlib.suppress(OSError):  # training outlives its watchdog
                self._watchdog.stdin.write(f"{line}\n".encode())


heartbeat = Heartbeat()
