"""An attempt's own folder, through which it publishes and prunes.

Both are renames out of or into that folder. A later attempt puts a plain file in its place, so the
file system itself refuses an attempt that was given up, at whichever instruction it was frozen.
"""

import contextlib
import json
import shutil
import uuid
from pathlib import Path
from typing import Any

ATTEMPTS = "attempts"
_LEDGER = "ledger.json"


class Superseded(Exception):
    """This attempt was given up, and a later one has begun."""


class AttemptFolder:
    def __init__(self, root: Path, number: int) -> None:
        self._number, self.path = number, root / ATTEMPTS / str(number)

    @property
    def ledger(self) -> Path:
        """How far the attempt has come, and at what cost. Its watchdog keeps it up to date."""
        return self.path / _LEDGER

    def take_over(self) -> dict[str, Any]:
        """Shuts all earlier attempts out. Returns the last one's ledger."""
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(parents=True, exist_ok=True)
        self.check()
        folders = [self.path.with_name(str(n)) for n in self._numbers() if n <= self._number]
        ledger: dict[str, Any] = next(filter(None, map(_read_ledger, reversed(folders))), {})
        with contextlib.suppress(OSError):  # an earlier attempt's half checkpoint may fill the disk
            self.ledger.write_text(json.dumps(ledger))
        for folder in folders[:-1]:
            while not folder.is_file():  # its attempt may make it again in between
                self.discard(folder)
                with contextlib.suppress(FileExistsError):
                    folder.touch(exist_ok=False)
        for leftover in self.path.glob("*/"):  # of a container that was restarted in its pod
            shutil.rmtree(leftover, ignore_errors=True)
        return ledger

    def check(self) -> None:
        if self.path.is_file() or any(number > self._number for number in self._numbers()):
            raise Superseded(f"attempt {self._number} was given up, and a later one has begun")

    def publish(self, own: Path, target: Path) -> None:
        self.discard(target)
        own.rename(target)

    def discard(self, folder: Path) -> None:
        if folder.exists():
            trash = folder.rename(self.path / f"trash-{uuid.uuid4().hex}")
            shutil.rmtree(trash, ignore_errors=True)

    def move_into(self, folder: Path, directory: str) -> Path:
        """Moves a folder into that directory beside the checkpoints, under a name of its own."""
        name = f"{folder.name}-{uuid.uuid4().hex[:6]}"
        # One rename, so that no crash leaves it in here, and by way of here, for the fence.
        (fenced := self.path / ".." / ".." / directory).mkdir(exist_ok=True)
        folder.rename(fenced / name)
        return self.path.parent.parent / directory / name

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.parent.glob("[0-9]*"))


def _read_ledger(folder: Path) -> Any:
    try:
        return json.loads((folder / _LEDGER).read_bytes())
    except (OSError, ValueError):
        return {}
