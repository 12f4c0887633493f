"""The `Storage` interface, with the retries and the range reader that all stores share."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar, cast

import tenacity

from shunter_steps.core.step import StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.credentials import Credentials

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])
MARKER = ".shunter-export.json"
# The prefix of the names under which unfinished transactions keep their files.
UPLOAD_PREFIX = ".shunter-upload-"
CHUNK_BYTES = 8 * 2**20
_READ_AHEAD_BYTES = 4 * 2**20
_MAX_BACKOFF_SECONDS = 60
# Twice the window of the Hub's rate limits.
MAX_RETRY_AFTER_SECONDS = 600


class TransientError(StepError):
    """A failure that a retry may fix. `retry_after` is the wait that the server asked for."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.is_final = retry_after > MAX_RETRY_AFTER_SECONDS


class Offline(StepError):
    """The failure of a request in offline mode."""


class Conflict(StepError):
    """A failure because another writer changed the store in between."""


@dataclass(frozen=True)
class RemoteFile:
    """A file in a store."""

    path: str
    """Its name relative to the URI. In a `Snapshot`, relative to the download directory."""
    key: str
    """Its full name in the store: an S3 key, a path in the repository or a local path."""
    size: int | None
    content: str | None = None
    """An ID that changes with the file's bytes, such as an ETag. Only such files are cached."""
    sha256: str | None = None

    @property
    def etag(self) -> str:
        return (self.content or "").strip('"')


@dataclass(frozen=True)
class Snapshot:
    """The files that a URI names at one moment."""

    files: Sequence[RemoteFile]
    origin: dict[str, Any] = field(default_factory=dict)
    """Their source, such as the commit, for the download's record."""
    is_one_file: bool = False


@dataclass
class LocalFile:
    """The first `size` bytes of a file to upload. The exporter's own log grows meanwhile."""

    path: Path
    size: int
    _sha256: str | None = None

    def chunks(self) -> Iterator[bytes]:
        return (self.read(offset, CHUNK_BYTES) for offset in range(0, self.size, CHUNK_BYTES))

    def read(self, offset: int, limit: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            content = file.read(count := min(limit, self.size - offset))
        if len(content) != count:
            raise StepError(f"{self.path} was truncated while it was being read")
        return content

    @property
    def sha256(self) -> str:
        # Python 3.11's cached_property would let only one thread hash at a time.
        self._sha256 = self._sha256 or _sha256(self.chunks())
        return self._sha256


def retried(method: Method) -> Method:
    """Decorate a method with its object's `translate_errors` and `retry`."""

    @wraps(method)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        def attempt() -> Any:
            with self.translate_errors():
                return method(self, *arguments, **options)

        return self.retry(attempt)

    return cast(Method, wrapper)


class Transaction(ABC):
    """One attempt to replace an export. Its methods are called in the order below.

    Once another transaction has fenced it off, it changes nothing more and raises Conflict.
    """

    @abstractmethod
    def stage(self, replacing: bool) -> None:
        """Transfer the files under hidden names. That is optional unless `replacing`."""

    @abstractmethod
    def fence_others(self) -> None:
        """Ensure that, of this transaction and any other, at most one changes the store."""

    @abstractmethod
    def begin(self, marker: bytes) -> None:
        """Write the marker that says that the export is incomplete."""

    @abstractmethod
    def remove(self, file: RemoteFile) -> None:
        """Remove a file of the earlier export."""

    @abstractmethod
    def publish(self, name: str) -> str | None:
        """Make a new file visible. Return its ETag, if the store has ETags."""

    @abstractmethod
    def commit(self, marker: bytes) -> None:
        """Write the final marker."""

    @abstractmethod
    def discard(self) -> None:
        """Remove the hidden files. Without a commit, also roll back as far as possible."""


class Storage(ABC):
    """The files under one URI, by relative name.

    Operations retry transient failures themselves, and raise StepErrors that name the fix.
    """

    is_local = False
    """Whether the files' keys are paths on this machine."""
    is_pinned = False
    """Whether the URI's content can never change."""
    keeps_history = False
    """Whether an overwritten file can be recovered."""
    offline_variable: str | None = None
    """The variable that turns on offline mode, if the store has one."""

    def __init__(self, uri: Any, credentials: Credentials, retries: int, is_dataset: bool) -> None:
        self.uri, self.credentials, self.is_dataset = uri, credentials, is_dataset
        self._retries = retries

    @property
    @abstractmethod
    def server(self) -> str:
        """The server's name in cache keys. With the URI, it identifies the files."""

    def connect(self) -> AbstractContextManager[None]:
        """Set up the client, for as long as the context lasts."""
        return nullcontext()

    @abstractmethod
    def translate_errors(self) -> AbstractContextManager[None]:
        """Turn the client's exceptions into StepErrors, transient ones into TransientErrors."""

    @abstractmethod
    def snapshot(self, target: Path) -> Snapshot:
        """List the file or directory that the URI names, for a download into `target`."""

    @abstractmethod
    def list(self, directory: str = ".", *, recursive: bool = True) -> dict[str, RemoteFile]:
        """Return a directory's files by name. A missing directory has none."""

    def stat(self, name: str) -> RemoteFile | None:
        """Return a file's metadata, or None if it is missing."""
        return self.list(str(PurePosixPath(name).parent), recursive=False).get(name)

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return a small file's content, or None if it is missing."""

    @abstractmethod
    def open(self, file: RemoteFile) -> BinaryIO:
        """Return a seekable stream that fetches only the parts that are read."""

    @abstractmethod
    def download(self, file: RemoteFile, target: Path) -> None:
        """Copy a file to `target`, whose directory exists."""

    @abstractmethod
    def create(self, workspace: Workspace) -> None:
        """Prepare the URI for writing. Raise if files there would not outlive the job."""

    @abstractmethod
    def upload(self, name: str, source: Path | bytes) -> None:
        """Write a file atomically."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""

    @abstractmethod
    def transaction(self, name: str, files: Mapping[str, LocalFile]) -> Transaction:
        """Start to commit several files together. `name` is unique, and has UPLOAD_PREFIX."""

    @abstractmethod
    def abort_transactions(self, prefix: str) -> None:
        """Fence off and remove the unfinished transactions whose names start with `prefix`."""

    def export_name(self, result: PurePosixPath) -> str | None:
        """Return the name under which a result is exported, or None to leave it out."""
        return str(result)

    @retried
    def sha256(self, file: RemoteFile) -> str:
        """Return a file's SHA-256. This reads the whole file unless the listing had it."""
        if file.sha256:
            return file.sha256
        with self.open(file) as stream:
            return _sha256(iter(lambda: stream.read(CHUNK_BYTES), b""))

    def retry(self, call: Callable[[], T]) -> T:
        """Call again after each TransientError, with exponential backoff or as the server asks."""
        backoff = tenacity.wait_exponential(max=_MAX_BACKOFF_SECONDS)

        def error_of(state: tenacity.RetryCallState) -> Any:
            return state.outcome and state.outcome.exception()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, TransientError) and not error.is_final
            ),
            stop=tenacity.stop_after_attempt(1 + self._retries),
            wait=lambda state: max(backoff(state), error_of(state).retry_after),
            before_sleep=lambda state: log.warning(
                "%s. Retrying in %.0f s", error_of(state), state.upcoming_sleep
            ),
            reraise=True,
        )
        try:
            return retrying(call)
        except TransientError as error:
            error.is_final = True  # an enclosing retry must not multiply the attempts
            raise

    @contextmanager
    def limit_retries(self, most: int) -> Iterator[None]:
        before, self._retries = self._retries, min(self._retries, most)
        try:
            yield
        finally:
            self._retries = before


def open_ranges(file: RemoteFile, fetch: Callable[[str, range], bytes]) -> BinaryIO:
    """Return a seekable, buffered stream over a function that fetches a range of a key's bytes."""
    reader = _RangeReader(file.size or 0, partial(fetch, file.key))
    return io.BufferedReader(reader, _READ_AHEAD_BYTES)


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def check_length(length: int, span: range) -> None:
    if length != len(span):
        raise TransientError(f"the server sent {length:,} bytes for a range of {len(span):,}")


def is_safe_path(name: str) -> bool:
    """Return whether a name stays inside the directory that it is relative to."""
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[range], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if span := range(self._position, min(self._position + len(buffer), self._size)):
            buffer[: len(span)] = self._fetch(span)
            self._position = span.stop
        return len(span)


def _sha256(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
