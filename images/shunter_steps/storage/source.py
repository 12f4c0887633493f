"""What the Hub, S3 and the file system have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol


@dataclass(frozen=True)
class RemoteFile:
    path: str
    """Where it goes, relative to the download's folder."""
    key: str
    """What the source calls it."""
    size: int | None
    content: str | None = None
    """A name that changes with the file's bytes. Without one, it is not cached."""


class Source(Protocol):
    def list_files(self) -> list[RemoteFile]: ...

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        """Write `file` to `stage / file.path`."""

    def open(self, file: RemoteFile) -> BinaryIO:
        """For reading in place. Only what is read is fetched."""

    def origin(self) -> dict[str, Any]:
        """What to record of where the files came from."""

    @property
    def server(self) -> str:
        """With the address, this says what is fetched."""

    @property
    def is_pinned(self) -> bool:
        """True if what the URI holds can never change."""

    @property
    def names_one_file(self) -> bool:
        """Known once the files are listed."""
