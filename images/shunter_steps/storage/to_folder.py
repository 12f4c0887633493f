"""A directory, for results or checkpoints."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from secrets import token_hex

from shunter.api.names import HOME, LOCAL_POD_VARIABLE
from shunter_steps.core.step import ProgressLog, StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.destination import MARKER, UPLOAD_PREFIX, Conflict, LocalFile, StoredFile
from shunter_steps.storage.retries import TransientError

_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)
_GONE_WITH_THE_POD = ("/", "/dev", "/dev/shm", HOME)


class FolderDestination:
    keeps_history = False

    def __init__(self, folder: Path, workspace: Workspace) -> None:
        self._folder, self._workspace = folder.resolve(), workspace

    def open(self) -> None:
        if self._folder.is_relative_to(self._workspace.root.resolve()):
            raise StepError(f"{self._folder} is on the job's own volume; choose a place outside it")
        mount = next(filter(os.path.ismount, [self._folder, *self._folder.parents]))
        in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ and LOCAL_POD_VARIABLE not in os.environ
        if in_a_pod and str(mount) in _GONE_WITH_THE_POD:
            raise StepError(f"{self._folder} would go with the pod; mount a volume there, on node")
        with _explained(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def read(self, name: str) -> bytes | None:
        with _explained(self._folder):
            return (self._folder / name).read_bytes() if (self._folder / name).is_file() else None

    def write(self, name: str, content: bytes) -> None:
        with _explained(self._folder):
            (self._folder / name).write_bytes(content)

    def delete(self, name: str) -> None:
        with _explained(self._folder):
            (self._folder / name).unlink(missing_ok=True)

    def files_in(self, directory: str) -> dict[str, StoredFile]:
        files = {}
        with _explained(self._folder), suppress(FileNotFoundError, NotADirectoryError):
            for path in filter(Path.is_file, (self._folder / directory).iterdir()):
                with suppress(FileNotFoundError):  # another export has just removed it
                    files[str(PurePosixPath(directory, path.name))] = StoredFile(
                        path.stat().st_size
                    )
        return files

    def sha256(self, name: str) -> str:
        with _explained(self._folder), (self._folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def discard_uploads(self, prefix: str) -> None:
        with _explained(self._folder):
            _discard(path for path in self._folder.iterdir() if path.name.startswith(prefix))

    def new_upload(self, name: str, files: Mapping[str, LocalFile]) -> "FolderUpload":
        return FolderUpload(self._folder / name, files)

    def sizes(self) -> dict[str, int]:
        files = (path for path in self._folder.rglob("*") if path.is_file())
        return {path.relative_to(self._folder).as_posix(): path.stat().st_size for path in files}

    def download(self, name: str, target: Path) -> None:
        try:
            target.hardlink_to(self._folder / name)
        except OSError:  # another file system, or another user's file
            shutil.copyfile(self._folder / name, target)

    def name_of(self, result: PurePosixPath) -> str:
        return str(result)

    def upload(self, files: Mapping[str, Path], stale: Sequence[str]) -> None:
        progress = ProgressLog(len(files), "files")
        with _explained(self._folder):
            for number, (name, path) in enumerate(files.items(), 1):
                (target := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                draft = target.with_name(f".{target.name}.partial")
                shutil.copyfile(path, draft)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.replace(target)
                progress.report(number)
            for name in stale:
                (self._folder / name).unlink(missing_ok=True)
                with suppress(OSError):
                    (self._folder / name).parent.rmdir()


class FolderUpload:
    """An export's files in a hidden directory at the destination, until they are renamed.

    Each change to the destination is a rename out of or into that directory, so removing it
    fences this upload off. That takes no lock, which NFS and Lustre may not have.
    """

    def __init__(self, staging: Path, files: Mapping[str, LocalFile]) -> None:
        self._staging, self._folder, self._files = staging, staging.parent, files
        # Numbers, which no loader's pattern matches.
        self._staged = {name: staging / str(number) for number, name in enumerate(files)}
        self._copied: dict[str, int] = {}
        self._undo: list[tuple[Path, Path]] = []

    def transfer(self, replacing: bool) -> None:
        progress = ProgressLog(sum(file.size for file in self._files.values()), "bytes")
        with self._fenced():
            if not self._copied:
                self._staging.mkdir(exist_ok=True)
            for name, file in self._files.items():
                if name not in self._copied:
                    _write_durably(self._staged[name], file.chunks())
                    self._copied[name] = file.size
                    progress.report(sum(self._copied.values()))

    def fence_others(self) -> None:
        with self._fenced():
            self._staging.stat()
            uploads = self._folder.glob(f"{UPLOAD_PREFIX}*")
            _discard(path for path in uploads if path != self._staging)

    def begin(self, marker: bytes) -> None:
        with self._fenced():
            if (self._folder / MARKER).exists() and not self._undo:
                shutil.copyfile(self._folder / MARKER, kept := self._staging / "earlier-marker")
                self._undo.append((kept, self._folder / MARKER))
            self._write_marker(marker)

    def remove(self, name: str, listed: StoredFile) -> None:
        with self._fenced():
            self._rename(self._folder / name, self._staging / f"earlier-{len(self._undo)}")
        with suppress(OSError):  # unless it is empty
            for directory in PurePosixPath(name).parents[:-1]:
                (self._folder / directory).rmdir()

    def publish(self, name: str) -> None:
        with self._fenced():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._rename(self._staged[name], self._folder / name)

    def commit(self, marker: bytes) -> None:
        undo, self._undo = self._undo, []  # a signal from here on leaves the new export whole
        try:
            with self._fenced():
                self._write_marker(marker)
        except StepError:
            self._undo = undo
            raise

    def discard(self) -> None:
        with suppress(OSError):
            for source, target in reversed(self._undo):
                if not target.is_relative_to(self._staging) and source.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _rename(self, source: Path, target: Path) -> None:
        # Noted first: an undo that fails is the last, whereas a missed one would leave a mix.
        self._undo.append((target, source))
        try:
            source.replace(target)
        except OSError:
            self._undo.pop()
            raise

    def _write_marker(self, marker: bytes) -> None:
        _write_durably(self._staging / MARKER, [marker])
        (self._staging / MARKER).replace(self._folder / MARKER)

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        with _explained(self._folder):
            try:
                yield
            except FileNotFoundError:
                raise Conflict(f"another export is writing to {self._folder}") from None


def _discard(uploads: Iterable[Path]) -> None:
    for upload in list(uploads):
        # The rename works on another user's upload too. Over NFS only the removal fences.
        aside = upload.with_name(f"{UPLOAD_PREFIX}discarded.{token_hex(8)}")
        with suppress(FileNotFoundError):
            shutil.rmtree(upload.rename(aside), ignore_errors=True)


def _write_durably(path: Path, chunks: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = TransientError if error.errno in _PASSING else StepError
        problem = f"user {os.getuid()} cannot write to {folder} ({error.strerror})"
        raise kind(f"{problem}; mend that, or choose another directory") from None
