"""The `Volume` interface: a job's files, and checksummed transfers of its results."""

import hashlib
import inspect
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from shunter.api.errors import BackendError
from shunter.backends import output_sender
from shunter.backends.output_sender import CHUNK
from shunter.lifecycle.observed import PvcState

_LONGEST_LISTING = 64 * 2**20
_USAGE_SCRIPT = """
import os, sys
stats = [os.lstat(f"{top}/{name}") for top, _, names in os.walk(sys.argv[1]) for name in names]
print(sum(s.st_size for s in stats), max([s.st_mtime for s in stats], default=0))
"""


class Transfer:
    """A stream of files from `output_sender`, each verified against its checksum."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        if not (line := stream.readline(_LONGEST_LISTING)).endswith(b"\n"):
            raise BackendError("the list of files is incomplete; try again")
        listing = json.loads(line)
        self.sizes: dict[str, int] = listing["sizes"]
        self.links: list[str] = listing["links"]
        """Symbolic links that were left out, as they lead to a directory or to nothing."""
        for name in self.sizes:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                problem = f'"{name}" would be written outside the directory'
                raise BackendError(f"{problem}, so nothing was fetched")

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield one file's bytes. Call this for every file, in the order of `sizes`."""
        digest, left = hashlib.sha256(), self.sizes[name]
        while left and (chunk := self._stream.read(min(left, CHUNK))):
            digest.update(chunk)
            left -= len(chunk)
            yield chunk
        if self._stream.read(digest.digest_size) != digest.digest():
            raise BackendError(f"{name} arrived {'truncated' if left else 'damaged'}; try again")


@dataclass(frozen=True)
class VolumeReader:
    """Reads a job's volume by running Python scripts where it is mounted."""

    python: Callable[[list[str]], Generator[bytes, None, None]]
    """Runs Python with these arguments, and yields its standard output."""
    workspace: str
    """The path of the job's directory, as those scripts see it."""

    @contextmanager
    def read(self, pattern: str, offsets: Mapping[str, int]) -> Iterator[Transfer]:
        """Transfer the files under output/ that match `pattern`, each from its offset."""
        arguments = ["-Ic", inspect.getsource(output_sender), f"{self.workspace}/output", pattern]
        with closing(self.python([*arguments, json.dumps(offsets)])) as chunks:
            yield Transfer(io.BufferedReader(_ChunkStream(chunks), CHUNK))

    def usage(self) -> tuple[int, float]:
        """Return the size of the job's files in bytes, and the time of the last write."""
        size, written = b"".join(self.python(["-Ic", _USAGE_SCRIPT, self.workspace])).split()
        return int(size), float(written)


class Volume(ABC):
    """A job's /workspace. The defaults suit a volume that this machine cannot see into."""

    location: str
    """Where the volume is, for messages."""
    results: str
    """Where its output directory is, for messages."""
    results_path: Path | None = None
    """That directory, if this machine can read it directly."""

    @abstractmethod
    def state(self) -> PvcState | None:
        """Return the PVC's current state, or None if it is gone."""

    @abstractmethod
    def open(self) -> AbstractContextManager[VolumeReader]: ...

    @abstractmethod
    def share_checkpoints(self) -> dict[str, str]:
        """Return the annotations with which a new job resumes from these checkpoints."""

    def is_empty(self) -> bool:
        """True if the volume is known to have no files, and nothing is writing to it."""
        return False

    @abstractmethod
    def has_files_outside_output(self) -> bool:
        """True if a user's own code may have written files that an export does not take."""

    def recorded_copy(self) -> Path | None:
        """Return the directory that the results were last copied to, if that is known."""
        return None

    def record_copy(self, directory: Path) -> None:
        """Remember a copy of the results for the deletion guard, if the backend can."""
        return


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
