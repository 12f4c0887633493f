"""A local run's folder: what was asked for, what has happened, and whether its runner lives."""

import fcntl
import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from shunter.api.base import Manifest
from shunter.backends.base import BackendError
from shunter.protocol.history import HISTORY_KEY, History, read_history

FORMAT_VERSION = 1


class Damaged(BackendError):
    """A stored file cannot be read."""


def shunter_home() -> Path:
    return Path(os.environ.get("SHUNTER_HOME") or "~/.shunter").expanduser().absolute()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def request(self) -> Path:
        """The TrainJob and its runtime. Only the client writes it."""
        return self.path / "run.json"

    @property
    def state(self) -> Path:
        """Status, pods and events. Only the runner writes it."""
        return self.path / "state.json"

    @property
    def history(self) -> Path:
        """What the job has reported. Only the runner writes it."""
        return self.path / "history.json"

    @property
    def token(self) -> Path:
        """With which the job's processes report."""
        return self.path / "progress-token"

    def stored_history(self) -> History:
        stored = read_stored(self.history)
        return read_history(stored[HISTORY_KEY]) if stored else History()

    def last_sign_of_life(self) -> datetime:
        written = [path.stat().st_mtime for path in (self.state, self.history) if path.exists()]
        return datetime.fromtimestamp(max(written, default=0), UTC)

    @property
    def copy(self) -> Path:
        """Where `--output` put the results."""
        return self.path / "copy.json"

    @property
    def home(self) -> Path:
        return self.path.parent.parent

    def log(self, pod: str) -> Path:
        return self.path / "logs" / f"{pod}.log"

    def report(self, pod: str) -> Path:
        """Stands for the pod's termination log."""
        return self.path / "logs" / f"{pod}.report"

    def claim(self, name: str) -> Path:
        """A claim made for this run goes with it. Any other is shared, and outlives it."""
        own = self.own_claim(name)
        return own if own.exists() else self.home / "claims" / name

    def own_claim(self, name: str) -> Path:
        return self.path / "volumes" / name

    def keys(self, kind: str, name: str) -> Path:
        """The folder that stands for a Secret or a ConfigMap, with one file per key."""
        own = self.path / f"{kind.lower()}s" / name
        return own if own.exists() else self.home / f"{kind.lower()}s" / name

    def lock(self) -> IO[str]:
        """The runner inherits this file. The lock ends with it, however it ends."""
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


def write_stored(path: Path, fields: Manifest) -> None:
    draft = path.with_suffix(f".{os.getpid()}.partial")
    draft.write_text(json.dumps({"formatVersion": FORMAT_VERSION, **fields}, indent=1))
    draft.replace(path)


def read_stored(path: Path) -> Manifest:
    """Empty if the file is not there yet."""
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError, PermissionError):
        raise Damaged(f"{path} is damaged or cannot be read") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("formatVersion"), int):
        raise Damaged(f"{path} is damaged")
    if fields.pop("formatVersion") > FORMAT_VERSION:
        raise Damaged(f"{path} was written by a newer Shunter; upgrade this one")
    return fields
