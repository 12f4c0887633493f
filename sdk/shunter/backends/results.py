"""Copies a job's results to a local directory. Only an earlier such copy is ever replaced."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.backends.state_files import Damaged, read_stored, write_stored

RECORD = ".shunter-results.json"
_USUAL_RESULTS = ("model", "adapter", "metrics.jsonl", "summary.json", "tensorboard", "logs")
# These files mark a directory as complete, so they are added last and removed first.
_LAST = ("adapter_config.json", "params.json", "config.json", "summary.json")


@dataclass(frozen=True)
class Output:
    """The directory that a local run copies its results to: `--output`."""

    directory: Path
    replaces: str | None = None
    """The UID of the job whose results may be replaced there."""


def output_to(directory: Path, *, replace: bool) -> Output:
    return Output(directory.absolute(), _owner_uid(directory) if replace else None)


def write_output(output: Output, results: Path, uid: str) -> None:
    """Copy the results to `--output`, replacing only what was there when the run began."""
    if not holds_results(output.directory, uid):
        replace = _owner_uid(output.directory) in (output.replaces, uid)
        copy_results(results, output.directory, uid, replace=replace)


def _owner_uid(directory: Path) -> str:
    return str(read_stored(directory / RECORD).get("uid", "")) if directory.is_dir() else ""


def check_destination(
    directory: Path,
    *,
    replace: bool,
    names: Iterable[str] = _USUAL_RESULTS,
    field: str = "--output",
) -> None:
    nearest = next(path for path in [directory, *directory.absolute().parents] if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidInput(field, f"{nearest} is not a directory that you can write to")
    earlier = _recorded_names(directory)
    for name in names:
        if name not in earlier and os.path.lexists(directory / name):
            raise InvalidInput(field, f"{directory / name} exists; choose another directory")
    if earlier and not replace:
        problem = f"{directory} holds an earlier run's results"
        raise InvalidInput(field, f"{problem}; choose another directory, or pass --replace")


def copy_results(
    results: Path,
    directory: Path,
    uid: str,
    *,
    replace: bool,
    move: bool = False,
    field: str = "--output",
) -> None:
    """Copy or move the results. An earlier copy goes last, and is restored on an error."""
    names = sorted(path.name for path in results.iterdir())
    check_destination(directory, replace=replace, names=names, field=field)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".shunter-arriving-", dir=directory) as work:
        arrived, aside = results, Path(work, "earlier")
        if not move or results.stat().st_dev != directory.stat().st_dev:
            arrived = shutil.copytree(results, Path(work, "new"))
            arrived.chmod(0o700)
        files = {
            str(p.relative_to(arrived)): _flushed(p) for p in arrived.rglob("*") if p.is_file()
        }
        record = {
            "names": names,
            "uid": uid,
            "sizes": {name: found.st_size for name, found in files.items()},
            "mtimes": {name: found.st_mtime_ns for name, found in files.items()},
        }
        aside.mkdir()
        with _locked(directory):
            check_destination(directory, replace=replace, names=names, field=field)
            earlier = _recorded_names(directory)
            out = [(directory / name, aside / name) for name in _in_order(earlier)[::-1]]
            into = [(arrived / name, directory / name) for name in _in_order(names)]
            _swap(directory, [*out, *into], sorted({*earlier, *names}))
            write_stored(directory / RECORD, record)


def _swap(directory: Path, renames: list[tuple[Path, Path]], names: list[str]) -> None:
    before, done = read_stored(directory / RECORD), []
    write_stored(directory / RECORD, {"names": names})  # no UID yet, as the copy is incomplete
    try:
        for source, target in renames:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                target.rename(source)
        write_stored(directory / RECORD, before or {"names": []})
        raise


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: _LAST.index(name) if name in _LAST else -1)


def _flushed(path: Path) -> os.stat_result:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path.stat()


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Lock the directory against another copy into it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock directories
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def holds_results(directory: Path, uid: str) -> bool:
    """True if the directory still has an intact copy of that job's results."""
    with suppress(Damaged, OSError, LookupError, TypeError, AttributeError):  # a damaged record
        record = read_stored(directory / RECORD)
        if record.get("uid") != uid or _recorded_names(directory) != set(record["names"]):
            return False
        # Sizes are not enough, since another run's weights have the same size.
        sizes, times = record.get("sizes", {}), record.get("mtimes", {})
        found = {name: (directory / name).stat() for name in sizes}
        return all(
            file.st_size == sizes[name] and times.get(name, file.st_mtime_ns) == file.st_mtime_ns
            for name, file in found.items()
        )
    return False


def _recorded_names(directory: Path) -> set[str]:
    recorded = read_stored(directory / RECORD).get("names", [])
    return {path.name for path in directory.glob("*") if path.name in recorded}
