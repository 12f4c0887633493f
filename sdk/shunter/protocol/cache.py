"""The cache of downloads and tokens, as it lies on a disk.

<kind>/<key>/       an entry's files, and its record
addresses/<key>     the entry that an address last led to
locks/<key>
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

CACHE_FOLDER = "cache"
FORMAT_VERSION = 1
KINDS = ("downloads", "tokens")
RECORD = ".shunter-entry.json"


def key_of(*facts: object) -> str:
    """Releases with other formats then share a folder, and never meet."""
    text = json.dumps([FORMAT_VERSION, *facts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@contextlib.contextmanager
def locked(cache: Path, key: str, *, wait: bool = True) -> Iterator[None]:
    """Raises BlockingIOError if another process has the entry, and `wait` is false."""
    (cache / "locks").mkdir(parents=True, exist_ok=True)
    with (cache / "locks" / key).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            pass  # Lustre may have no locks. Entries appear by a rename, so work is only repeated
        yield


def entry_record(entry: Path) -> dict[str, Any]:
    """Empty unless the entry is whole."""
    try:
        record: dict[str, Any] = json.loads((entry / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record


def remove_entry(cache: Path, entry: Path) -> bool:
    """False if a job is reading or writing it."""
    try:
        with locked(cache, entry.name.partition(".")[0], wait=False):
            (entry / RECORD).unlink(missing_ok=True)
            shutil.rmtree(entry)
    except BlockingIOError:
        return False
    return True


_JOB_FOLDER = re.compile(r"(.+)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


@dataclass(frozen=True)
class Holding:
    name: str
    """Its path from the top."""
    kind: str
    """`downloads`, `tokens` or `job`."""
    label: str
    size: int
    used: float
    uid: str = ""


def holdings(top: Path) -> list[Holding]:
    return [*_cached(top), *_job_folders(top)]


def remove(top: Path, names: Collection[str]) -> list[Holding]:
    """Returns what is gone. A name counts only if `holdings` gives it."""
    removed = []
    for holding in (holding for holding in holdings(top) if holding.name in names):
        if holding.kind == "job":
            shutil.rmtree(top / holding.name)
        elif not remove_entry(top / CACHE_FOLDER, top / holding.name):
            continue
        removed.append(holding)
    return removed


def _cached(top: Path) -> Iterator[Holding]:
    for kind in KINDS:
        for entry in sorted((top / CACHE_FOLDER / kind).glob("*")):
            with contextlib.suppress(FileNotFoundError):  # pruned or renamed meanwhile
                record = entry_record(entry)
                used = (entry / RECORD if record else entry).stat().st_mtime
                label = record.get("label", "unfinished")
                yield Holding(str(entry.relative_to(top)), kind, label, _size(entry), used)


def _job_folders(top: Path) -> Iterator[Holding]:
    for folder in sorted([*top.glob("*"), *top.glob("claims/*/*")]):
        if (
            (found := _JOB_FOLDER.fullmatch(folder.name))
            and folder.is_dir()
            and not folder.is_symlink()
        ):
            name, used = str(folder.relative_to(top)), folder.stat().st_mtime
            yield Holding(name, "job", found[1], _size(folder), used, found[2])


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total


if __name__ == "__main__":
    top, names = Path(sys.argv[1]), set(sys.argv[2:])
    for holding in remove(top, names) if names else holdings(top):
        print(json.dumps(asdict(holding)))
