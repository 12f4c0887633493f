"""The on-disk cache of downloads and tokens, and a script that lists or deletes its entries.

    <kind>/<key>/       an entry's files, and its record
    addresses/<key>     the entry that a URI last resolved to
    locks/<key>

Usage: cache.py ROOT [NAME...]. The source is sent to a pod, so it uses only the standard library.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

CACHE_DIR = "cache"
FORMAT_VERSION = 1
KINDS = ("downloads", "tokens")
RECORD = ".shunter-entry.json"
_JOB_DIRECTORY = re.compile(r"(.+)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def key_of(*inputs: object) -> str:
    """Return a cache key. It includes the format's version, so releases can share a cache."""
    text = json.dumps([FORMAT_VERSION, *inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@contextlib.contextmanager
def locked(cache: Path, key: str, *, wait: bool = True) -> Iterator[None]:
    """Lock an entry. Unless `wait`, raise BlockingIOError if another process holds the lock."""
    (cache / "locks").mkdir(parents=True, exist_ok=True)
    with (cache / "locks" / key).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            pass  # Lustre may lack locks. Entries appear by rename, so work is at worst repeated
        yield


def entry_record(entry: Path) -> dict[str, Any]:
    """Return an entry's metadata, which is empty unless the entry is complete."""
    try:
        record: dict[str, Any] = json.loads((entry / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record


def remove_entry(cache: Path, entry: Path) -> bool:
    """Delete an entry. Return False, and keep it, if a job is using it."""
    try:
        with locked(cache, entry.name.partition(".")[0], wait=False):
            (entry / RECORD).unlink(missing_ok=True)
            shutil.rmtree(entry)
    except BlockingIOError:
        return False
    return True


@dataclass(frozen=True)
class StoredEntry:
    """A cache entry or a job's directory, on a PVC or in the local state directory."""

    name: str
    """Its path, relative to the root."""
    kind: str
    """`downloads`, `tokens` or `job`."""
    label: str
    size: int
    used: float
    uid: str = ""


def stored_entries(root: Path) -> list[StoredEntry]:
    return [*_cache_entries(root), *_job_directories(root)]


def remove(root: Path, names: Collection[str]) -> list[StoredEntry]:
    """Delete the listed items that have these names, and return those that were deleted."""
    removed = []
    for item in (item for item in stored_entries(root) if item.name in names):
        if item.kind == "job":
            shutil.rmtree(root / item.name)
        elif not remove_entry(root / CACHE_DIR, root / item.name):
            continue
        removed.append(item)
    return removed


def _cache_entries(root: Path) -> Iterator[StoredEntry]:
    for kind in KINDS:
        for entry in sorted((root / CACHE_DIR / kind).glob("*")):
            with contextlib.suppress(FileNotFoundError):  # pruned or renamed meanwhile
                record = entry_record(entry)
                used = (entry / RECORD if record else entry).stat().st_mtime
                label = record.get("label", "unfinished")
                yield StoredEntry(str(entry.relative_to(root)), kind, label, _size(entry), used)


def _job_directories(root: Path) -> Iterator[StoredEntry]:
    for directory in sorted([*root.glob("*"), *root.glob("claims/*/*")]):
        found = _JOB_DIRECTORY.fullmatch(directory.name)
        if found and directory.is_dir() and not directory.is_symlink():
            name, used = str(directory.relative_to(root)), directory.stat().st_mtime
            yield StoredEntry(name, "job", found[1], _size(directory), used, found[2])


def _size(directory: Path) -> int:
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total


if __name__ == "__main__":
    root, names = Path(sys.argv[1]), set(sys.argv[2:])
    for item in remove(root, names) if names else stored_entries(root):
        print(json.dumps(asdict(item)))
