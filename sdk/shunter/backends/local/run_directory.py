"""The layout of a local run's directory, with its state files, logs and lock."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from shunter.backends.results import Output
from shunter.backends.state_files import Damaged, read_stored, write_stored
from shunter.protocol.history import HISTORY_KEY, History, read_history

POLL_SECONDS = 0.1
_LONGEST_LINE = 2**20


def shunter_home() -> Path:
    return Path(os.environ.get("SHUNTER_HOME") or "~/.shunter").expanduser().absolute()


class RunDirectory:
    """One run's directory under $SHUNTER_HOME."""

    def __init__(self, path: Path) -> None:
        self.path, self.home = path, path.parent.parent
        self.request = path / "run.json"  # the TrainJob and its runtime, written by the client
        self.state = path / "state.json"  # status, pods and events, written by the runner
        self.history = path / "history.json"  # reported metrics, written by the runner
        self.copy = path / "copy.json"  # the directory that the results were last copied to
        self.token = path / "progress-token"  # authenticates the job's progress reports

    def stored_history(self) -> History:
        stored = read_stored(self.history)
        return read_history(stored[HISTORY_KEY]) if stored else History()

    def output(self) -> Output | None:
        with contextlib.suppress(Damaged):
            if wanted := read_stored(self.request).get("output"):
                return Output(Path(wanted["directory"]), wanted["replaces"])
        return None

    def set_output(self, output: Output) -> None:
        """Store `--output` with the run, so that it is written whoever resumes the run."""
        wanted = {"directory": str(output.directory), "replaces": output.replaces}
        write_stored(self.request, read_stored(self.request) | {"output": wanted})

    def last_write(self) -> datetime:
        written = [path.stat().st_mtime for path in (self.state, self.history) if path.exists()]
        return datetime.fromtimestamp(max(written, default=0), UTC)

    def log(self, pod: str) -> Path:
        return self.path / "logs" / f"{pod}.log"

    def log_lines(self, pod: str, is_over: Callable[[], bool]) -> Iterator[str]:
        """Yield the lines of a pod's log, and wait for more until `is_over`."""
        with self.log(pod).open("a+b") as log:
            log.seek(0)
            pending, over = b"", False
            while True:
                pending += log.readline(_LONGEST_LINE)
                if pending.endswith(b"\n") or len(pending) >= _LONGEST_LINE or (over and pending):
                    yield pending.decode(errors="replace").rstrip("\r\n")
                    pending = b""
                elif over:
                    return
                elif not (over := is_over()):
                    time.sleep(POLL_SECONDS)

    def report(self, pod: str) -> Path:
        """The file that stands in for the pod's termination log."""
        return self.path / "logs" / f"{pod}.report"

    def volume(self, name: str) -> Path:
        """The directory for a PVC: the run's own if it has one, and otherwise a shared one."""
        own = self.own_volume(name)
        return own if own.exists() else self.home / "claims" / name

    def own_volume(self, name: str) -> Path:
        return self.path / "volumes" / name

    def keys(self, kind: str, name: str) -> Path:
        """The directory that stands in for a Secret or a ConfigMap, with one file per key."""
        own = self.path / f"{kind.lower()}s" / name
        return own if own.exists() else self.home / f"{kind.lower()}s" / name

    def lock(self) -> IO[str]:
        """Take the run's lock. The runner inherits it, so it is released when the runner exits."""
        file = (self.path / "runner.lock").open("w")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def has_runner(self) -> bool:
        try:
            with (self.path / "runner.lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
