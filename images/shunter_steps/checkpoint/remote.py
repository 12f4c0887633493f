"""Checkpoints at an `s3://` or `file://` URI. One is complete once its record is there."""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from shunter.api.annotations import RESUME_FROM
from shunter.api.names import JOB_VARIABLE
from shunter_steps.checkpoint.checkpoints import DAMAGED, RECORD, Checkpoint, Damaged
from shunter_steps.core.cache import link_or_copy
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace, write_record
from shunter_steps.storage import open_annotated
from shunter_steps.storage.base import RemoteFile, Storage
from shunter_steps.storage.credentials import DOWNLOAD_RETRIES

T = TypeVar("T")
# Names the job that owns the mirror, with a copy on that job's PVC. A later job may take over.
OWNER = "mirror.json"
# Marks a checkpoint's directory while it is uploaded or deleted. A directory with neither this
# nor a record is a damaged checkpoint.
INCOMPLETE = "incomplete"
_DIRECTORY = re.compile(rf"({DAMAGED}/)?step-[^/]+/|(?={re.escape(RECORD)}$)")


class Remote:
    """The checkpoint files in a store, by name."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.read, self.write = storage, storage.read, storage.upload
        self._listed: dict[str, RemoteFile] = {}

    def sizes(self) -> dict[str, int]:
        self._listed = self.storage.list()
        return {name: file.size or 0 for name, file in self._listed.items()}

    def download(self, name: str, target: Path) -> None:
        """Fetch a file that `sizes` has listed."""
        if self.storage.is_local:
            link_or_copy(Path(self._listed[name].key), target)
        else:
            self.storage.download(self._listed[name], target)

    def upload(self, files: Mapping[str, Path], stale: Sequence[str]) -> None:
        """Upload `files` and then delete `stale`, both in order."""
        for name, path in files.items():
            self.storage.upload(name, path)
        for name in stale:
            self.storage.delete(name)


@contextmanager
def connected(uri: str, annotation: str, workspace: Workspace) -> Iterator[Remote]:
    with open_annotated(uri, annotation, DOWNLOAD_RETRIES) as storage:
        yield Remote(storage)


def listed_folders(sizes: Mapping[str, int]) -> list[str]:
    """Return the checkpoints' directories with a trailing slash, or "" if the URI names one."""
    return sorted({found[0] for name in sizes if (found := _DIRECTORY.match(name))}, reverse=True)


def held_checkpoints(sizes: Mapping[str, int]) -> list[str]:
    """Return the fully uploaded directories: newest first, and those marked damaged last."""
    held = (prefix for prefix in listed_folders(sizes) if not is_incomplete(prefix, sizes))
    return sorted(held, key=lambda prefix: is_set_aside(prefix, sizes))


def is_incomplete(prefix: str, sizes: Mapping[str, int]) -> bool:
    return prefix + INCOMPLETE in sizes and prefix + RECORD not in sizes


def is_set_aside(prefix: str, sizes: Mapping[str, int]) -> bool:
    """Return whether a checkpoint is marked damaged. S3 cannot rename, so a file marks it there."""
    return prefix.startswith(f"{DAMAGED}/") or prefix + DAMAGED in sizes


def described_at(remote: Remote, prefix: str, sizes: Mapping[str, int]) -> Checkpoint:
    """Read a checkpoint's record. Raise Damaged if that fails, or if a file has the wrong size."""
    if (record := remote.read(prefix + RECORD)) is None and prefix + RECORD in sizes:
        raise Damaged(f"its {RECORD} is listed but cannot be read; check the permissions")
    checkpoint = Checkpoint.from_record(Path(prefix), record)
    checkpoint.check_sizes(sizes, prefix)
    return checkpoint


def claim(remote: Remote, workspace: Workspace) -> None:
    """Make this job the mirror's owner."""
    remote.storage.create(workspace)
    workspace.checkpoints.mkdir(exist_ok=True)
    owner = workspace.checkpoints / OWNER
    write_record(owner, {"job": os.environ.get(JOB_VARIABLE), "id": uuid.uuid4().hex})
    remote.write(OWNER, owner.read_bytes())


def occupied(uri: str) -> StepError:
    fix = f"to resume from them, set {RESUME_FROM} to the same URI, or else choose another"
    return StepError(f"{uri} holds checkpoints already; {fix}")


def patiently(attempt: Callable[[], T]) -> T:
    return attempt()
