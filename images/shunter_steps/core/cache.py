"""Moves files between a workspace and the cache. Hard links make that free of time and space."""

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
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace


@dataclass(frozen=True)
class Cache:
    root: Path
    workspace: Path
    linkable_workspace: Path

    @classmethod
    def from_environment(cls, workspace: Workspace) -> "Cache | None":
        if not (root := os.environ.get(CACHE_VARIABLE)):
            return None
        with suppress(OSError):
            Path(root, "locks").mkdir(parents=True, exist_ok=True)
        if not os.access(Path(root, "locks"), os.W_OK):
            log.warning("Going on without the cache: user %d may not write %s", os.getuid(), root)
            return None
        linkable = os.environ.get(LINKABLE_WORKSPACE_VARIABLE) or workspace.root
        return cls(Path(root), workspace.root, Path(linkable))

    @contextmanager
    def entry(self, kind: str, key: str) -> Iterator["Entry"]:
        """A job that wants the same entry waits here, and then finds it filled."""
        with locked(self.root, key):
            yield Entry(self, self.root / kind / key)

    def remember(self, request: str, answer: dict[str, Any]) -> None:
        with suppress(OSError):
            (folder := self.root / "addresses").mkdir(exist_ok=True)
            (draft := folder / token_hex(8)).write_text(json.dumps(answer))
            draft.replace(folder / request)

    def recall(self, request: str) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads((self.root / "addresses" / request).read_bytes()))
        return {}

    def linkable(self, path: Path) -> Path:
        inside = path.is_relative_to(self.workspace)
        return self.linkable_workspace / path.relative_to(self.workspace) if inside else path


@dataclass(frozen=True)
class Entry:
    cache: Cache
    folder: Path

    def files(self) -> list[str]:
        """Empty if there is no entry, or if a job has changed a file of it through its link."""
        stamps = entry_record(self.folder).get("files", {})
        intact = all(_stamp(self.folder / name) == stamp for name, stamp in stamps.items())
        return list(stamps) if intact else []

    def restore(self, target: Path) -> None:
        for name in entry_record(self.folder)["files"]:
            _link(self.folder / name, self.cache.linkable(target / name))
        with suppress(OSError):
            (self.folder / RECORD).touch()

    def keep(self, source: Path, names: Sequence[str], label: str) -> None:
        """The job has what it needs by now, so no failure here is the job's."""
        draft = self.folder.with_suffix(f".{token_hex(4)}")
        try:
            for name in names:
                _link(self.cache.linkable(source / name), draft / name)
                (draft / name).chmod((draft / name).stat().st_mode & 0o444)
            stamps = {name: _stamp(draft / name) for name in names}
            record = {"format_version": FORMAT_VERSION, "label": label, "files": stamps}
            (draft / RECORD).write_text(json.dumps(record))
            if not self.files():
                shutil.rmtree(self.folder, ignore_errors=True)
                draft.rename(self.folder)
        except OSError as error:
            log.warning("Could not add to the cache: %s", error)
        shutil.rmtree(draft, ignore_errors=True)


def _stamp(path: Path) -> list[int] | None:
    with suppress(FileNotFoundError):
        return [(status := path.stat()).st_size, int(status.st_mtime)]
    return None


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)
