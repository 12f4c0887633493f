"""A copy of a job's results. Only an earlier such copy is ever replaced."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.backends.local.run_folder import read_stored, write_stored

RECORD = ".shunter-results.json"
_USUAL_RESULTS = ("model", "adapter", "metrics.jsonl", "summary.json", "tensorboard", "logs")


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
    names = sorted(path.name for path in results.iterdir())
    check_destination(folder, replace=replace, names=names, field=field)
    for path in (folder / name for name in delivered(folder)):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    write_stored(folder / RECORD, {"names": names})
    files = (path for path in results.rglob("*") if path.is_file())
    sizes = {str(path.relative_to(results)): path.stat().st_size for path in files}
    for name in names:
        copy = shutil.copytree if (results / name).is_dir() else shutil.copy2
        (shutil.move if move else copy)(results / name, folder / name)
    write_stored(folder / RECORD, {"names": names, "uid": uid, "sizes": sizes})


def holds_results(folder: Path, uid: str) -> bool:
    """Whether all that was delivered for that job is still there."""
    record = read_stored(folder / RECORD)
    if record.get("uid") != uid or delivered(folder) != set(record["names"]):
        return False
    return all(
        (folder / name).is_file() and (folder / name).stat().st_size == size
        for name, size in record.get("sizes", {}).items()
    )


def delivered(folder: Path) -> set[str]:
    recorded = read_stored(folder / RECORD).get("names", [])
    return {path.name for path in folder.glob("*") if path.name in recorded}
