"""python -m shunter.api.holdings TOP [NAME ...]: lists what a shared folder holds, or removes it.

On a cluster this runs in a pod, as only a pod can see into a claim.
"""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from shunter.api.cache import CACHE_FOLDER, KINDS, RECORD, entry_record, remove_entry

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
