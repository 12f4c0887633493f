"""Checkpoints at an `s3://` or `file://` address. One counts once its record is there."""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from shunter.api.annotations import RESUME_FROM
from shunter.api.names import CREDENTIALS_PREFIX, JOB_VARIABLE
from shunter.api.uris import FileUri, S3Uri, parse_uri
from shunter_steps.checkpoint.checkpoints import DAMAGED, RECORD, Checkpoint, Damaged
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace, write_record
from shunter_steps.storage.retries import DOWNLOAD_RETRIES, with_retries
from shunter_steps.storage.to_folder import FolderDestination
from shunter_steps.storage.variables import settings_under

T = TypeVar("T")
# Both here and there. A job sends nothing to an address that a later job has made its own.
OWNER = "mirror.json"
# A file in a checkpoint's folder while that is sent or deleted. Without it, a folder that has no
# record is a checkpoint that has lost its record.
INCOMPLETE = "incomplete"
_FOLDER = re.compile(rf"({DAMAGED}/)?step-[^/]+/|(?={re.escape(RECORD)}$)")


class Remote(Protocol):
    def open(self) -> None: ...

    def sizes(self) -> dict[str, int]: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def download(self, name: str, target: Path) -> None: ...

    def upload(self, files: Mapping[str, Path], stale: Sequence[str]) -> None: ...


@contextmanager
def connected(text: str, annotation: str, workspace: Workspace) -> Iterator[Remote]:
    address = parse_uri(text, annotation)
    with settings_under(CREDENTIALS_PREFIX):
        try:
            if isinstance(address, FileUri):
                yield FolderDestination(address.path, workspace)
            else:
                from shunter_steps.storage.to_s3 import S3Destination  # boto3 is slow to import

                assert isinstance(address, S3Uri)
                yield S3Destination(address)
        except StepError as error:
            raise StepError(f"{annotation}: {error}") from None


def listed_folders(sizes: Mapping[str, int]) -> list[str]:
    """All checkpoints' folders, each with its slash. The address may itself be a checkpoint's."""
    return sorted({found[0] for name in sizes if (found := _FOLDER.match(name))}, reverse=True)


def held_checkpoints(sizes: Mapping[str, int]) -> list[str]:
    """The folders that are or once were whole: newest first, and those set aside last."""
    held = (folder for folder in listed_folders(sizes) if not is_incomplete(folder, sizes))
    return sorted(held, key=lambda folder: is_set_aside(folder, sizes))


def is_incomplete(folder: str, sizes: Mapping[str, int]) -> bool:
    return folder + INCOMPLETE in sizes and folder + RECORD not in sizes


def is_set_aside(folder: str, sizes: Mapping[str, int]) -> bool:
    """S3 cannot rename, so in a mirror a file in the folder says so."""
    return folder.startswith(f"{DAMAGED}/") or folder + DAMAGED in sizes


def described_at(remote: Remote, folder: str, sizes: Mapping[str, int]) -> Checkpoint:
    """Raises Damaged unless its record can be read, and each file is listed at its size."""
    if (record := remote.read(folder + RECORD)) is None and folder + RECORD in sizes:
        raise Damaged(f"its {RECORD} is listed but cannot be read; check the permissions")
    checkpoint = Checkpoint.from_record(Path(folder), record)
    checkpoint.check_sizes(sizes, folder)
    return checkpoint


def claim(remote: Remote, workspace: Workspace) -> None:
    remote.open()
    workspace.checkpoints.mkdir(exist_ok=True)
    owner = workspace.checkpoints / OWNER
    write_record(owner, {"job": os.environ.get(JOB_VARIABLE), "id": uuid.uuid4().hex})
    remote.write(OWNER, owner.read_bytes())


def occupied(address: str) -> StepError:
    fix = f"to go on from them, set {RESUME_FROM} to the same; else choose another address"
    return StepError(f"{address} holds checkpoints already; {fix}")


def patiently(attempt: Callable[[], T]) -> T:
    return with_retries(attempt, DOWNLOAD_RETRIES)
