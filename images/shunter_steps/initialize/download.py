"""Fetches the chosen files side by side, with retries and progress."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
)

from shunter_steps.download_folder import staging
from shunter_steps.initialize.selection import check_paths, model_files, without_ignored
from shunter_steps.initialize.source import RemoteFile, Source, TransientError
from shunter_steps.step import ProgressLog, StepError, log

T = TypeVar("T")
_PARALLEL_FILES = 4


def download(source: Source, address: str, kind: str, folder: Path) -> None:
    listed = _with_retries(source.list_files)
    files = without_ignored(listed, os.environ.get("IGNORE_PATTERNS", ""))
    if not files:
        cause = "IGNORE_PATTERNS leaves no file of" if listed else "there are no files in"
        raise StepError(f"{cause} {address}")
    if kind == "model" and not source.names_one_file:
        files = model_files(files, address)
    check_paths(files)
    log.info("Fetching %d file(s) from %s", len(files), address)
    origin = {"address": address, **source.origin()}
    with staging(folder, [file.path for file in files], origin) as stage:
        _fetch_all(source, files, stage)


def _fetch_all(source: Source, files: Sequence[RemoteFile], stage: Path) -> None:
    def fetch(file: RemoteFile) -> None:
        target = stage / file.path
        target.parent.mkdir(parents=True, exist_ok=True)
        source.fetch(file, stage)
        if file.size is not None and target.stat().st_size != file.size:
            raise TransientError(f"{file.key} arrived with the wrong size; is it being written?")

    sizes = [file.size for file in files if file.size is not None]
    total = sum(sizes) if len(sizes) == len(files) else None
    progress = ProgressLog(total, "bytes")
    # This pool's threads are daemons, so the first failure ends the step without waiting for them.
    with ThreadPool(_PARALLEL_FILES) as pool:
        results = pool.imap_unordered(lambda file: _with_retries(lambda: fetch(file)), files)
        pending = len(files)
        while pending:
            with contextlib.suppress(multiprocessing.TimeoutError):
                results.next(timeout=1)
                pending -= 1
            if pending and progress.due:
                arrived = _bytes_in(stage)
                progress.report(min(arrived, total - 1) if total else arrived)
    total = sum((stage / file.path).stat().st_size for file in files)
    ProgressLog(total, "bytes").report(total)


def _with_retries(attempt: Callable[[], T]) -> T:
    def announce(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        log.warning("%s. Trying again in %.0f s", error, state.upcoming_sleep)

    retrying = Retrying(
        retry=retry_if_exception_type(TransientError),
        stop=stop_after_attempt(1 + int(os.environ.get("DOWNLOAD_RETRIES", 5))),
        wait=wait_exponential(max=60),
        before_sleep=announce,
        reraise=True,
    )
    return retrying(attempt)


def _bytes_in(folder: Path) -> int:
    """Every client writes somewhere under the staging folder, so this is their common progress."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = Path(parent, name).stat()
                total += min(status.st_size, status.st_blocks * 512)
    return total
