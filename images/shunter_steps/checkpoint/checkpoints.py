"""A checkpoint is a folder `step-N` of an engine's own files, the metrics so far, and a record."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunter_steps.core.checksums import collect, first_changed, fsync
from shunter_steps.core.workspace import check_format, write_record

RECORD, METRICS = "checkpoint.json", "metrics.jsonl"
# Names the checkpoint that is being sent to the mirror, so that it is not pruned meanwhile.
IN_TRANSIT = "in-transit"
# Beside the checkpoints, a directory of those that were set aside. Nothing deletes them.
DAMAGED = "damaged"
# In the workspace, the start of the name of a directory with what an earlier job left there.
EARLIER = "earlier-checkpoints-"
_BYTES_SAMPLED = 2**16


class Damaged(Exception):
    """A checkpoint cannot be used as it is now. The cause may be a passing one."""

    @classmethod
    def in_file(cls, name: str) -> "Damaged":
        return cls(f"{name} is not as it was written")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: Mapping[str, Any]

    @property
    def step(self) -> int:
        return int(self.record["step"])

    @property
    def files(self) -> dict[str, int]:
        """Their sizes, by path. The record is not among them."""
        return dict(self.record["files"])

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Reads all of it, and raises Damaged unless it is whole."""
        checkpoint = cls.skim(folder)
        if name := checkpoint.changed_file():
            raise Damaged.in_file(name)
        return checkpoint

    @classmethod
    def skim(cls, folder: Path) -> "Checkpoint":
        """A quick check, of the record and of each file's size and ends."""
        checkpoint = cls.described_in(folder)
        try:
            paths = {name: folder / name for name in checkpoint.files}
            checkpoint.check_sizes({n: p.stat().st_size for n, p in paths.items() if p.is_file()})
            for name, size in checkpoint.files.items():
                if size and _sample(paths[name]) != checkpoint.record["samples"].get(name):
                    raise Damaged.in_file(name)
        except OSError as error:
            raise Damaged(f"a file cannot be read ({error})") from None
        return checkpoint

    @classmethod
    def described_in(cls, folder: Path) -> "Checkpoint":
        try:
            return cls.from_record(folder, (folder / RECORD).read_bytes())
        except FileNotFoundError:
            return cls.from_record(folder, None)
        except OSError as error:
            raise Damaged(f"its {RECORD} cannot be read ({error.strerror})") from None

    @classmethod
    def from_record(cls, folder: Path, content: bytes | None) -> "Checkpoint":
        if content is None:
            raise Damaged(f"it has no {RECORD}")
        try:
            record = json.loads(content)
            check_format(record.pop("format_version"), str(folder / RECORD))
            if record.pop("record_checksum", None) not in (None, _record_checksum(record)):
                raise Damaged.in_file(RECORD)
            checkpoint = cls(folder, record)
            if checkpoint.step and checkpoint.files and {"identity", "samples"} <= record.keys():
                return checkpoint
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise Damaged(f"its {RECORD} cannot be read")

    def check_sizes(self, found: Mapping[str, int], prefix: str = "") -> None:
        for name, size in self.files.items():
            if prefix + name not in found:
                raise Damaged(f"{name} is missing")
            if found[prefix + name] != size:
                raise Damaged(f"{name} has {found[prefix + name]:,} of its {size:,} bytes")

    def changed_file(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Reads that rank's share of the files. Older checkpoints have only `skim`'s checks."""
        checksums = self.record.get("checksums", {})
        largest_first = sorted(checksums, key=self.files.__getitem__, reverse=True)
        return first_changed(self.folder, checksums, largest_first[rank::ranks])


def folder_name(step: int) -> str:
    return f"step-{step:09}"


def checkpoint_folders(root: Path) -> list[Path]:
    """Newest first, whole or not. Unlike a glob, it never takes an error for an empty directory."""
    try:
        return sorted((p for p in root.iterdir() if p.name.startswith("step-")), reverse=True)
    except FileNotFoundError:
        return []


def seal(folder: Path, fields: Mapping[str, Any]) -> None:
    """All is on the disk when this returns, so an older checkpoint may then be deleted."""
    checksums = collect(folder)
    record = {
        **fields,
        "id": uuid.uuid4().hex[:8],
        "files": {name: (folder / name).stat().st_size for name in checksums},
        "samples": {name: _sample(folder / name) for name in checksums},
        "checksums": checksums,
    }
    write_record(folder / RECORD, record | {"record_checksum": _record_checksum(record)})
    fsync(folder / RECORD)


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _sample(path: Path) -> int:
    """A checksum of both ends."""
    with path.open("rb") as file:
        head = file.read(_BYTES_SAMPLED)
        file.seek(max(0, os.fstat(file.fileno()).st_size - _BYTES_SAMPLED))
        return zlib.crc32(head + file.read())
