"""Fetches files side by side, with retries and progress."""

import contextlib
import multiprocessing
import os
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from shunter_steps.core.step import ProgressLog
from shunter_steps.storage.retries import DOWNLOAD_RETRIES, TransientError, with_retries
from shunter_steps.storage.source import RemoteFile, Source

_PARALLEL_FILES = 4


def fetch_all(source: Source, files: Sequence[RemoteFile], stage: Path) -> None:
    def fetch(file: RemoteFile) -> None:
        target = stage / file.path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # it may be a link into the cache
        source.fetch(file, stage)
        if file.size is not None and target.stat().st_size != file.size:
            raise TransientError(f"{file.key} arrived with the wrong size; is it being written?")

    sizes = [file.size for file in files if file.size is not None]
    total = sum(sizes) if len(sizes) == len(files) else None
    progress = ProgressLog(total, "bytes")
    # This pool's threads are daemons, so the first failure ends the step without waiting for them.
    with ThreadPool(_PARALLEL_FILES) as pool:
        results = pool.imap_unordered(
            lambda file: with_retries(lambda: fetch(file), DOWNLOAD_RETRIES), files
        )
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


def _bytes_in(folder: Path) -> int:
    """Every client writes somewhere under the staging folder, so this is their common progress."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = Path(parent, name).stat()
                total += min(status.st_size, status.st_blocks * 512)
    return total
