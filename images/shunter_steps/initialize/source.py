"""What the Hub, S3 and the file system have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from shunter_steps.step import StepError


class TransientError(StepError):
    """Trying again may help."""


@dataclass(frozen=True)
class RemoteFile:
    path: str
    """Where it goes, relative to the download's folder."""
    key: str
    """What the source calls it."""
    size: int | None


class Source(Protocol):
    def list_files(self) -> list[RemoteFile]: ...

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        """Write `file` to `stage / file.path`."""

    def origin(self) -> dict[str, Any]:
        """What to record of where the files came from."""

    @property
    def names_one_file(self) -> bool:
        """Known once the files are listed."""
