"""`--output DIR`: a copy of a local run's results that outlives the run."""

import os
import shutil
from pathlib import Path

from shunter.api.errors import InvalidInput

_RESULTS = ("model", "adapter", "metrics.jsonl", "summary.json", "tensorboard", "logs")


def check_destination(folder: Path, *, replace: bool) -> None:
    taken = [name for name in _RESULTS if (folder / name).exists()]
    if taken and not (replace and (folder / "summary.json").exists()):
        fix = "or pass --replace" if (folder / "summary.json").exists() else "or move that away"
        raise InvalidInput("--output", f"{folder / taken[0]} exists; choose another folder, {fix}")
    nearest = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidInput("--output", f"{nearest} is not a folder that you can write to")


def deliver(results: Path, folder: Path) -> None:
    # An earlier run's adapter must not stay beside this run's model.
    for path in (folder / name for name in _RESULTS):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    shutil.copytree(results, folder, dirs_exist_ok=True)
