"""Downloads the files that a job needs from a URI, or takes them from the cache."""

import multiprocessing
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any

from shunter.api.names import CHECK_FAMILY_VARIABLE
from shunter.protocol.cache import key_of
from shunter.training.families import check_family
from shunter.training.model_files import read_config
from shunter_steps.core.cache import Cache, Entry
from shunter_steps.core.downloads import staging
from shunter_steps.core.step import ProgressLog, StepError, log
from shunter_steps.storage import open_storage
from shunter_steps.storage.base import (
    Offline,
    RemoteFile,
    Snapshot,
    Storage,
    TransientError,
    is_safe_path,
)
from shunter_steps.storage.credentials import Credentials

_PARALLEL_FILES = 4
_RETRIES_IF_CACHED = 2
_IGNORE_PATTERNS = "IGNORE_PATTERNS"
# In order of preference. Repositories often hold the same weights in several formats.
_WEIGHT_FORMATS = (
    r"model(-\d+-of-\d+)?\.safetensors",
    r"pytorch_model(-\d+-of-\d+)?\.bin",
    r".*\.safetensors",
    r".*\.(bin|pt|pth|ckpt)",
)
_CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".yaml", ".yml")


def download(uri: str, kind: str, directory: Path, cache: Cache | None, prefix: str = "") -> bool:
    """Fill `directory`, and return whether the cache had the files.

    `kind` is "dataset", "model", or "tokenizer" for a model without its weights. `prefix` is that
    of the variables with the credentials.
    """
    credentials, field = Credentials.from_environment(prefix), f"spec.initializer.{kind}.storageUri"
    with open_storage(uri, credentials, field=field, is_dataset=kind == "dataset") as storage:
        return _Download(storage, uri, kind, directory, cache).run()


@dataclass(frozen=True)
class _Download:
    storage: Storage
    uri: str
    kind: str
    directory: Path
    cache: Cache | None

    def run(self) -> bool:
        ignored = self.storage.credentials.get(_IGNORE_PATTERNS, "")
        request = key_of(self.storage.server, self.uri, self.kind, ignored)
        last = self.cache.recall(request) if self.cache else {}
        snapshot = snapshot_or_outage(self.storage, self.directory, is_cached=bool(last))
        if isinstance(snapshot, StepError):
            assert self.cache
            with self.cache.entry("downloads", last["key"]) as entry:
                if not self._restore(entry, last["origin"]):
                    raise snapshot
            if not self.storage.is_pinned:
                variable = self.storage.offline_variable
                log.warning("%s is set, so the cached copy may be out of date", variable)
            return True
        address = self.uri
        if self.kind != "dataset" and (inner := _model_in_results(snapshot.files)):
            snapshot, address = replace(snapshot, files=inner), f"{address.rstrip('/')}/model"
        files, origin = self._select(snapshot), {"address": address, **snapshot.origin}
        if not self.cache or not all(file.content for file in files):
            self._fetch(files, origin)
            return False
        key = key_of(sorted((file.path, file.size, file.content) for file in files))
        with self.cache.entry("downloads", key) as entry:
            if not (was_cached := self._restore(entry, origin)):
                self._fetch(files, origin)
                entry.keep(self.directory, [file.path for file in files], self.uri)
        self.cache.remember(request, {"key": key, "origin": origin})
        return was_cached

    def _select(self, snapshot: Snapshot) -> list[RemoteFile]:
        if not (files := without_ignored(snapshot.files, self.storage)):
            cause = f"{_IGNORE_PATTERNS} excludes all" if snapshot.files else "there are no"
            raise StepError(f"{cause} files in {self.uri}")
        if self.kind == "model" and not snapshot.is_one_file:
            files = _model_files(files, self.uri)
        if self.kind == "tokenizer" and not snapshot.is_one_file:
            files = [file for file in files if _is_config(file.path)]
        check_paths(file.path for file in files)
        return files

    def _restore(self, entry: Entry, origin: dict[str, Any]) -> bool:
        if not (names := entry.files()):
            return False
        with staging(self.directory, names, origin) as stage:
            entry.restore(stage)
        log.info("Took %d file(s) of %s from the cache", len(names), self.uri)
        return True

    def _fetch(self, files: Sequence[RemoteFile], origin: dict[str, Any]) -> None:
        if self.kind == "model" and os.environ.get(CHECK_FAMILY_VARIABLE):
            self._check_family({file.path: file for file in files})
        log.info("Downloading %d file(s) from %s", len(files), self.uri)
        sizes = [file.size for file in files if file.size is not None]
        total = sum(sizes) if len(sizes) == len(files) else None
        progress = ProgressLog(total, "bytes")
        # The pool's threads are daemons, so the first failure ends the step without waiting.
        with (
            staging(self.directory, [file.path for file in files], origin) as stage,
            ThreadPool(_PARALLEL_FILES) as pool,
        ):
            results = pool.imap_unordered(lambda file: self._fetch_one(file, stage), files)
            pending = len(files)
            while pending:
                with suppress(multiprocessing.TimeoutError):
                    results.next(timeout=1)
                    pending -= 1
                if pending and progress.due:
                    arrived = _bytes_in(stage)
                    progress.report(min(arrived, total - 1) if total else arrived)
            total = sum((stage / file.path).stat().st_size for file in files)
            ProgressLog(total, "bytes").report(total)

    def _check_family(self, files: Mapping[str, RemoteFile]) -> None:
        if "config.json" in files and "adapter_config.json" not in files:
            self.directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".config-", dir=self.directory) as scratch:
                download_file(
                    self.storage, files["config.json"], path := Path(scratch, "config.json")
                )
                check_family(read_config(path))

    def _fetch_one(self, file: RemoteFile, stage: Path) -> None:
        download_file(self.storage, file, stage / file.path)
        final = self.directory / file.path
        is_link = (stage / file.path).is_symlink()
        if is_link and final.exists() and not final.is_symlink() and final.samefile(file.key):
            # The link would replace the very file that it points to.
            (stage / file.path).unlink()
            shutil.copyfile(file.key, stage / file.path)


def download_file(storage: Storage, file: RemoteFile, target: Path) -> None:
    """Download one file, and check its size against the listing."""

    def attempt() -> None:
        target.unlink(missing_ok=True)  # it may be a hard link into the cache
        storage.download(file, target)
        if file.size is not None and target.stat().st_size != file.size:
            raise TransientError(f"{file.key} arrived with the wrong size; is it being written?")

    target.parent.mkdir(parents=True, exist_ok=True)
    storage.retry(attempt)


def snapshot_or_outage(storage: Storage, target: Path, is_cached: bool) -> Snapshot | StepError:
    """List a URI's files. Return the error instead if the cached listing may be used.

    That is allowed in offline mode, and for a URI that pins a commit: others may have changed.
    """
    is_known = is_cached and storage.is_pinned
    try:
        with storage.limit_retries(_RETRIES_IF_CACHED) if is_known else nullcontext():
            return storage.snapshot(target)
    except (TransientError, Offline) as error:
        if is_known or (is_cached and isinstance(error, Offline)):
            return error
        if is_cached and (variable := storage.offline_variable):
            fix = f"To use the cached copy, which may be out of date, set {variable}=1"
            raise StepError(f"{error}. {fix}") from None
        raise


def without_ignored(files: Sequence[RemoteFile], storage: Storage) -> list[RemoteFile]:
    patterns = storage.credentials.get(_IGNORE_PATTERNS, "").split(",")
    globs = [glob.strip() for glob in patterns if glob.strip()]
    return [
        file
        for file in files
        if not any(fnmatch(file.key, glob) or fnmatch(file.path, glob) for glob in globs)
    ]


def check_paths(names: Iterable[str]) -> None:
    for name in names:
        if not is_safe_path(name):
            raise StepError(f'"{name}" would be written outside the download directory; rename it')


def _model_in_results(files: Sequence[RemoteFile]) -> list[RemoteFile]:
    """If the files are a job's results, return those of `model/`, as if the URI named that."""
    paths = {file.path for file in files}
    if "model/config.json" not in paths or paths & {"config.json", "adapter_config.json"}:
        return []
    inner = (file for file in files if file.path.startswith("model/"))
    return [replace(file, path=file.path.removeprefix("model/")) for file in inner]


def _model_files(files: Sequence[RemoteFile], uri: str) -> list[RemoteFile]:
    """Select one format of the weights, with the configuration and the tokenizer."""
    for pattern in _WEIGHT_FORMATS:
        if weights := {file.path for file in files if re.fullmatch(pattern, file.path)}:
            break
    else:
        suffixes = sorted({PurePosixPath(file.path).suffix for file in files} - {""})
        raise StepError(
            f"{uri} has no weights in safetensors or PyTorch format "
            f"(its files end in {', '.join(suffixes) or 'nothing'}); choose another model"
        )
    indexes = tuple({f"{PurePosixPath(path).suffix}.index.json" for path in weights})
    return [
        file
        for file in files
        if file.path in weights or file.path.endswith(indexes) or _is_config(file.path)
    ]


def _is_config(path: str) -> bool:
    """Return whether a file is part of a model's configuration or tokenizer."""
    return path.endswith(_CONFIG_SUFFIXES) and not path.endswith(".index.json")


def _bytes_in(directory: Path) -> int:
    """Measure the progress of all clients at once: each writes under the staging directory."""
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                status = Path(parent, name).stat()
                total += min(status.st_size, status.st_blocks * 512)
    return total
