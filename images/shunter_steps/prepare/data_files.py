"""Finds the dataset's files among whatever was downloaded."""

import glob
import re
from pathlib import Path

from shunter.api.settings import Settings
from shunter_steps.prepare.rows import SUFFIXES
from shunter_steps.step import StepError

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_OTHER_SPLITS = {"test", "validation", "valid", "val", "dev", "eval"}


def find_data_files(dataset: Path, settings: Settings) -> list[Path]:
    folder = dataset / (settings.data_dir or "")
    if settings.data_files:
        return [path for pattern in settings.data_files for path in _matching(folder, pattern)]
    if not folder.is_dir():
        raise StepError(f"dataset.data_dir: {folder} is not a folder")
    everything = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]
    files = [
        path
        for path in everything
        if SUFFIXES.get(path.suffix.lower()) in ({settings.source} - {None} or SUFFIXES.values())
        and path.name not in _METADATA
    ]
    if not files:
        found = ", ".join(path.name for path in everything[:5]) or "nothing"
        raise StepError(f"the dataset has no JSON, JSON Lines or Parquet file; it has {found}")
    return _of_split(files, folder, settings.split)


def _matching(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).is_file():
        return [folder / pattern]
    # Path.glob refuses the absolute patterns that Kubeflow's SDK sends.
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    if not (files := [folder / name for name in sorted(names) if (folder / name).is_file()]):
        raise StepError(f'dataset.data_files: no file in {folder} matches "{pattern}"')
    return files


def _of_split(files: list[Path], folder: Path, split: str) -> list[Path]:
    """As on the Hub, a word in a file's path names its split."""
    paths = {file: str(file.relative_to(folder)).lower() for file in files}

    def is_named(file: Path, word: str) -> bool:
        return bool(re.search(rf"(?<![a-z]){word.lower()}(?![a-z])", paths[file]))

    if named := [file for file in files if is_named(file, split)]:
        return named
    if split != "train":
        raise StepError(f'dataset.split: no file has "{split}" in its path; use dataset.data_files')
    unnamed = [file for file in files if not any(is_named(file, word) for word in _OTHER_SPLITS)]
    return unnamed or files
