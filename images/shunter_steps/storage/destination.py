"""What an export needs of a directory, an S3 prefix or a Hub repository."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar

from shunter.api.annotations import EXPORT_TO
from shunter.api.names import CREDENTIALS_PREFIX
from shunter.api.uris import HubUri, S3Uri, parse_uri
from shunter.protocol.export import TEMPORARY_MOUNT_VARIABLE
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.retries import with_retries
from shunter_steps.storage.variables import settings_under

T = TypeVar("T")
MARKER = ".shunter-export.json"
# Begins the name of what an unfinished upload keeps at the destination.
UPLOAD_PREFIX = ".shunter-upload-"
UPLOAD_RETRIES = "UPLOAD_RETRIES"
_CHUNK = 8 * 2**20


@dataclass
class LocalFile:
    """A file of the results, up to the size that it had. The exporter's own log grows."""

    path: Path
    size: int
    _sha256: str | None = None

    def chunks(self) -> Iterator[bytes]:
        return (self.read(offset, _CHUNK) for offset in range(0, self.size, _CHUNK))

    def read(self, offset: int, limit: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            content = file.read(count := min(limit, self.size - offset))
        if len(content) != count:
            raise StepError(f"{self.path} became shorter while it was read")
        return content

    @property
    def sha256(self) -> str:
        # Python 3.11's cached_property would let only one thread hash at a time.
        self._sha256 = self._sha256 or sha256_of(self.chunks())
        return self._sha256


@dataclass(frozen=True)
class StoredFile:
    """A file at the destination, with whichever identities of its content are known."""

    size: int
    sha256: str | None = None
    etag: str | None = None


class Conflict(StepError):
    """Another writer got in between, so the export must look at the destination again."""


class Upload(Protocol):
    """One attempt to replace an export. Once another has fenced it off, it raises Conflict."""

    def transfer(self, replacing: bool) -> None:
        """Brings the files over unseen, at least if `replacing`. A second call goes on."""

    def fence_others(self) -> None:
        """From here on, either no other upload changes the destination, or this one does not."""

    def begin(self, marker: bytes) -> None:
        """Records that the files are about to change."""

    def remove(self, name: str, listed: StoredFile) -> None: ...

    def publish(self, name: str) -> str | None:
        """Gives a file its name. Returns its ETag, if the store has such."""

    def commit(self, marker: bytes) -> None: ...

    def discard(self) -> None:
        """Removes what it keeps at the destination. Before `commit`, it undoes what it can."""


class Destination(Protocol):
    keeps_history: bool
    """Whether a file that is overwritten can be had back."""

    def open(self) -> None:
        """Makes the place, if that takes a step of its own."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def delete(self, name: str) -> None: ...

    def files_in(self, directory: str) -> dict[str, StoredFile]:
        """Lists a directory's files, without its subdirectories. The top is "."."""

    def sha256(self, name: str) -> str:
        """Reads the whole file."""

    def name_of(self, result: PurePosixPath) -> str | None:
        """Where a file of the results goes, if anywhere."""

    def discard_uploads(self, prefix: str) -> None:
        """Fences off and removes the unfinished uploads whose names begin so."""

    def new_upload(self, name: str, files: Mapping[str, LocalFile]) -> Upload: ...


@contextmanager
def connected(uri: str, workspace: Workspace) -> Iterator[Destination]:
    address = parse_uri(uri, EXPORT_TO)
    with settings_under(CREDENTIALS_PREFIX):
        try:
            if isinstance(address, HubUri):
                os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
                from shunter_steps.storage.to_hub import HubDestination

                yield HubDestination(address, "model")
            elif isinstance(address, S3Uri):
                from shunter_steps.storage.to_s3 import S3Destination

                yield S3Destination(address)
            else:
                from shunter_steps.storage.to_folder import FolderDestination

                mount = os.environ.get(TEMPORARY_MOUNT_VARIABLE)
                if mount and address.path.resolve().is_relative_to(Path(mount).resolve()):
                    problem = f"{address.path} is on a volume that goes with the pod or the job"
                    raise StepError(f"{problem}; choose a directory on a PVC that stays")
                yield FolderDestination(address.path, workspace)
        except StepError as error:
            raise StepError(f"{EXPORT_TO}: {error}") from None


def local_results(workspace: Workspace, destination: Destination) -> dict[str, LocalFile]:
    """The files of the results, by their names at the destination."""
    files = {}
    for path in _files_under(workspace.output):
        result = PurePosixPath(path.relative_to(workspace.output))
        if result.parts[0][0] != "." and (name := destination.name_of(result)):
            files[name] = LocalFile(path, path.stat().st_size)
    return files


def _files_under(directory: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, or a script's `output/model -> ../checkpoints/last` would be left out."""
    real = directory.resolve()
    if not real.is_dir() or any(parent.is_relative_to(real) for parent in above):
        return
    for path in sorted(directory.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from _files_under(path, (*above, real))


def files_beside(destination: Destination, names: Iterable[str]) -> dict[str, StoredFile]:
    """All files in the directories of `names`. The destination may hold a great many others."""
    directories = sorted({str(PurePosixPath(name).parent) for name in names})
    listings = (patiently(destination.files_in, directory) for directory in directories)
    return {name: file for listing in listings for name, file in listing.items()}


def sha256_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def is_log(name: str) -> bool:
    return name.startswith("logs/")


def patiently(call: Callable[..., T], *arguments: object) -> T:
    return with_retries(lambda: call(*arguments), UPLOAD_RETRIES)
