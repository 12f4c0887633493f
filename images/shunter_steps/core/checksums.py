"""Checksums of whole files, for checkpoints and for the weights that the trainer leaves.

Each rank hashes the files that it wrote, while they are in its page cache and on their way to the
disk. The first rank collects the results.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import xxhash

from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import read_record, write_record

_OF_THE_WEIGHTS = "checksums.json"
_OF_A_RANK = "checksums-of-rank-{}.json"
# It stays in the CPU's cache. After each block the thread must wait for the interpreter's lock.
_BLOCK_BYTES = 2**20
_THREADS = 4
Flush = Callable[[Path], None]


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        block = memoryview(bytearray(min(_BLOCK_BYTES, os.fstat(file.fileno()).st_size)))
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()


def fsync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def _flushing(folder: Path, checksums: dict[str, str]) -> Iterator[Flush]:
    pending: dict[str, Future[str]] = {}
    with ThreadPoolExecutor(_THREADS) as threads:

        def flush(path: Path) -> None:
            pending[path.relative_to(folder).as_posix()] = threads.submit(checksum, path)
            fsync(path)

        yield flush
    checksums |= {name: future.result() for name, future in pending.items()}


@contextmanager
def hashing(folder: Path, rank: int) -> Iterator[Flush]:
    """Yields a function that flushes a file of this rank's to the disk, and hashes it meanwhile."""
    checksums: dict[str, str] = {}
    with _flushing(folder, checksums) as flush:
        yield flush
    (folder / _OF_A_RANK.format(rank)).write_text(json.dumps(checksums))


def hash_shards(folder: Path, rank: int) -> None:
    """Hashes this rank's files of a PyTorch distributed checkpoint."""
    with hashing(folder, rank) as flush:
        for path in list(folder.rglob(f"__{rank}_*.distcp")):
            flush(path)


def collect(folder: Path) -> dict[str, str]:
    """The checksums of all files, by path. Call it once every rank has written and hashed."""
    checksums: dict[str, str] = {}
    paths = {path for path in folder.rglob("*") if path.is_file()}
    for path in [path for path in paths if path.match(_OF_A_RANK.format("*"))]:
        checksums |= json.loads(path.read_bytes())
        path.unlink()
        paths.remove(path)
    with _flushing(folder, checksums) as flush:
        for path in paths - {folder / name for name in checksums}:
            flush(path)
    return dict(sorted(checksums.items()))


def first_changed(folder: Path, checksums: Mapping[str, str], names: Iterable[str]) -> str | None:
    """The first of those files that cannot be read, or does not match its checksum."""

    def changed(name: str) -> str | None:
        try:
            return None if checksum(folder / name) == checksums[name] else name
        except OSError:
            return name

    with ThreadPoolExecutor(_THREADS) as threads:
        return next(filter(None, threads.map(changed, names)), None)


def seal_weights(folder: Path) -> None:
    write_record(folder / _OF_THE_WEIGHTS, {"checksums": collect(folder)})
    fsync(folder / _OF_THE_WEIGHTS)


def check_weights(folder: Path) -> None:
    """Raises unless the trained weights are as written. Older ones have no checksums."""
    if not (folder / _OF_THE_WEIGHTS).exists():
        return
    try:
        checksums = read_record(folder / _OF_THE_WEIGHTS, "the trainer")["checksums"]
        name = first_changed(folder, checksums, checksums)
    except (ValueError, KeyError):
        name = _OF_THE_WEIGHTS
    if name:
        raise StepError(
            f"the trained weights are damaged: {folder / name} is missing or not as it was "
            "written. Put it back and export again, or start a new job with shunter/resume-from "
            "at this job's checkpoints"
        )
