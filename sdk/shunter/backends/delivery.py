"""A copy of a job's results. Only an earlier such copy is ever replaced."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.backends.local.run_folder import read_stored, write_stored

RECORD = ".shunter-results.json"
_USUAL_RESULTS = ("model", "adapter", "metrics.jsonl", "summary.json", "tensorboard", "logs")
# What makes a directory load, or shows it to be whole, is the last in and the first out.
_LAST = ("adapter_config.json", "params.json", "config.json", "summary.json")


def check_destination(
    folder: Path, *, replace: bool, names: Iterable[str] = _USUAL_RESULTS, field: str = "--output"
) -> None:
    nearest = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidInput(field, f"{nearest} is not a folder that you can write to")
    earlier = delivered(folder)
    for name in names:
        if name not in earlier and os.path.lexists(folder / name):
            raise InvalidInput(field, f"{folder / name} exists; choose another folder")
    if earlier and not replace:
        problem = f"{folder} holds an earlier run's results"
        raise InvalidInput(field, f"{problem}; choose another folder, or pass --replace")


def deliver(
    results: Path,
    folder: Path,
    uid: str,
    *,
    replace: bool,
    move: bool = False,
    field: str = "--output",
) -> None:
    """An earlier copy stays until the new one has arrived, and comes back after an error."""
    names = sorted(path.name for path in results.iterdir())
    check_destination(folder, replace=replace, names=names, field=field)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".shunter-arriving-", dir=folder) as work:
        arrived, aside = results, Path(work, "earlier")
        if not move or results.stat().st_dev != folder.stat().st_dev:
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
        with _locked(folder):
            check_destination(folder, replace=replace, names=names, field=field)
            earlier = delivered(folder)
            out = [(folder / name, aside / name) for name in sorted(earlier, key=_turn)[::-1]]
            into = [(arrived / name, folder / name) for name in sorted(names, key=_turn)]
            _swap(folder, [*out, *into], sorted({*earlier, *names}))
            write_stored(folder / RECORD, record)


def _swap(folder: Path, renames: list[tuple[Path, Path]], names: list[str]) -> None:
    before, done = read_stored(folder / RECORD), []
    write_stored(folder / RECORD, {"names": names})  # without a UID, it is no job's whole copy
    try:
        for source, target in renames:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                target.rename(source)
        write_stored(folder / RECORD, before or {"names": []})
        raise


def _turn(name: str) -> int:
    return _LAST.index(name) if name in _LAST else -1


def _flushed(path: Path) -> os.stat_result:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path.stat()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against another delivery to the same directory."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS locks no directories
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def holds_results(folder: Path, uid: str) -> bool:
    """Whether all that was delivered for that job is still there."""
    record = read_stored(folder / RECORD)
    if record.get("uid") != uid or delivered(folder) != set(record["names"]):
        return False
    # Another run's weights have the same size.
    sizes, times = record.get("sizes", {}), record.get("mtimes", {})
    found = {name: (folder / name).stat() for name in sizes if (folder / name).is_file()}
    return found.keys() == sizes.keys() and all(
        file.st_size == sizes[name] and times.get(name, file.st_mtime_ns) == file.st_mtime_ns
        for name, file in found.items()
    )


def delivered(folder: Path) -> set[str]:
    recorded = read_stored(folder / RECORD).get("names", [])
    return {path.name for path in folder.glob("*") if path.name in recorded}
