"""The cache of downloads and tokens, as it lies on a disk.

<kind>/<key>/       an entry's files, and its record
addresses/<key>     the entry that an address last led to
locks/<key>
"""

import contextlib
import fcntl
import hashlib
import json
import shutil
from collections.abc import Iterator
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
