"""The cache of downloads and tokens that jobs share. It hard-links files where it can."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

from shunter.api.names import CACHE_VARIABLE, LINKABLE_WORKSPACE_VARIABLE
from shunter.protocol.cache import FORMAT_VERSION, RECORD, entry_record, locked
from shunter.protocol.history import AFRESH, FROM_CACHE
from shunter_steps.core.report_file import update_report
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace


@dataclass(frozen=True)
class Cache:
    """The cache's directory, as one job sees it."""

    root: Path
    workspace: Path
    linkable_workspace: Path
    """The workspace's path on the cache's mount: a hard link cannot cross mounts."""

    @classmethod
    def from_environment(cls, workspace: Workspace) -> "Cache | None":
        if not (root := os.environ.get(CACHE_VARIABLE)):
            return None
        with suppress(OSError):
            Path(root, "locks").mkdir(parents=True, exist_ok=True)
        if not os.access(Path(root, "locks"), os.W_OK):
            log.warning("Not using the cache: user %d cannot write to %s", os.getuid(), root)
            return None
        linkable = os.environ.get(LINKABLE_WORKSPACE_VARIABLE) or workspace.root
        return cls(Path(root), workspace.root, Path(linkable))

    @contextmanager
    def entry(self, kind: str, key: str) -> Iterator["Entry"]:
        """Lock an entry. Another job that needs it waits here, and then finds it filled."""
        with locked(self.root, key):
            yield Entry(self, self.root / kind / key)

    def remember(self, request: str, answer: dict[str, Any]) -> None:
        """Store a small record, such as a URI's last listing, for `recall`."""
        with suppress(OSError):
            (directory := self.root / "addresses").mkdir(exist_ok=True)
            (draft := directory / token_hex(8)).write_text(json.dumps(answer))
            draft.replace(directory / request)

    def recall(self, request: str) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads((self.root / "addresses" / request).read_bytes()))
        return {}

    def linkable(self, path: Path) -> Path:
        inside = path.is_relative_to(self.workspace)
        return self.linkable_workspace / path.relative_to(self.workspace) if inside else path


@dataclass(frozen=True)
class Entry:
    """One set of cached files."""

    cache: Cache
    directory: Path

    def files(self) -> list[str]:
        """Return the files' names, or none if a job has changed one through its hard link."""
        stamps = entry_record(self.directory).get("files", {})
        intact = all(file_stamp(self.directory / name) == stamp for name, stamp in stamps.items())
        return list(stamps) if intact else []

    def restore(self, target: Path) -> None:
        for name in entry_record(self.directory)["files"]:
            link_or_copy(self.directory / name, self.cache.linkable(target / name))
        with suppress(OSError):
            (self.directory / RECORD).touch()

    def keep(self, source: Path, names: Sequence[str], label: str) -> None:
        """Add files to the cache. A failure is only logged, since the job already has them."""
        draft = self.directory.with_suffix(f".{token_hex(4)}")
        try:
            for name in names:
                link_or_copy(self.cache.linkable(source / name), draft / name)
                (draft / name).chmod((draft / name).stat().st_mode & 0o444)
            stamps = {name: file_stamp(draft / name) for name in names}
            record = {"format_version": FORMAT_VERSION, "label": label, "files": stamps}
            (draft / RECORD).write_text(json.dumps(record))
            if not self.files():
                shutil.rmtree(self.directory, ignore_errors=True)
                draft.rename(self.directory)
        except OSError as error:
            log.warning("Could not add to the cache: %s", error)
        shutil.rmtree(draft, ignore_errors=True)


def file_stamp(path: Path) -> list[int] | None:
    """Return a file's size and mtime. Whole seconds, since some file systems drop the rest."""
    with suppress(FileNotFoundError):
        return [(status := path.stat()).st_size, int(status.st_mtime)]
    return None


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


class CacheUse:
    """Whether this step had a cache hit, for the job's timeline."""

    was_hit: bool | None = None

    def report(self) -> None:
        """Call this on success only: after a failure, the termination message holds the cause."""
        if self.was_hit is not None:
            update_report(activity=FROM_CACHE if self.was_hit else AFRESH)


cache_use = CacheUse()
