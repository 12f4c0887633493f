"""Finds the dataset's files among whatever was downloaded."""

import glob
import re
from pathlib import Path

from shunter.api.settings import Settings
from shunter_steps.prepare.rows import SUFFIXES
from shunter_steps.step import StepError, log

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Data that cannot be read. Such a file is refused by name if it is chosen, never passed over.
_UNREADABLE = {".csv", ".tsv", ".arrow", ".xlsx", ".gz", ".zst", ".bz2", ".xz", ".zip"}
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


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
    formats = {settings.source} if settings.source else set(SUFFIXES.values())
    readable = [
        path
        for path in everything
        if SUFFIXES.get(path.suffix.lower()) in formats and path.name not in _METADATA
    ]
    if not readable:
        found = ", ".join(path.name for path in everything[:5]) or "nothing"
        raise StepError(f"the dataset has no JSON, JSON Lines or Parquet file; it has {found}")
    twins = set(map(_without_suffixes, readable))
    files = readable + [
        path
        for path in everything
        if path.suffix.lower() in _UNREADABLE and _without_suffixes(path) not in twins
        if not settings.source
    ]
    chosen = _of_split(files, folder, settings.split)
    if passed := sorted(set(files) - set(chosen)):
        listed = ", ".join(path.name for path in passed[:5])
        log.info("Passing over %d file(s) of other splits: %s", len(passed), listed)
    return chosen


def _without_suffixes(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])


def _matching(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).is_file():
        return [folder / pattern]
    # Path.glob refuses the absolute patterns that Kubeflow's SDK sends.
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    if not (files := [folder / name for name in sorted(names) if (folder / name).is_file()]):
        raise StepError(f'dataset.data_files: no file in {folder} matches "{pattern}"')
    return files


def _of_split(files: list[Path], folder: Path, split: str) -> list[Path]:
    """As on the Hub, a word in a file's name, or else in its nearest folder's, names its split."""
    wanted = _SPLIT_OF_WORD.get(split.lower(), split.lower())
    words = {wanted: wanted} | _SPLIT_OF_WORD
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])")

    def split_of(file: Path) -> str | None:
        parts = reversed(file.relative_to(folder).parts)
        found = next(filter(None, (pattern.search(part.lower()) for part in parts)), None)
        return words[found[1]] if found else None

    if named := [file for file in files if split_of(file) == wanted]:
        return named
    unnamed = files if len(files) == 1 else [file for file in files if not split_of(file)]
    if wanted != "train" or not unnamed:
        raise StepError(f'dataset.split: no file is named for "{split}"; use dataset.data_files')
    return unnamed
