"""Finds the dataset's files among whatever was downloaded."""

import glob
import re
from pathlib import Path

from shunter.api.settings import Settings
from shunter_steps.prepare.rows import FORMATS, format_of
from shunter_steps.step import StepError, log

_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[cs]e|notice|requirements).*\.txt",
    re.I,
)
# Data that cannot be read. Such a file is refused by name if it is chosen, never passed over.
_UNREADABLE = {".xlsx", ".xls", ".xml", ".gz", ".zst", ".bz2", ".xz", ".zip"}
# How the Hub names the files of one configuration and split.
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}")
# Of one file in several formats, the first of these is read.
_PREFERENCE = ("parquet", "arrow", "json", "csv", "text", None)
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def find_data_files(dataset: Path, settings: Settings, split: str) -> list[Path]:
    folder = dataset / (settings.data_dir or "")
    if settings.data_files and split != settings.held_out_split:
        matches = (path for pattern in settings.data_files for path in _matching(folder, pattern))
        return list(dict.fromkeys(matches))
    if not folder.is_dir():
        raise StepError(f"dataset.data_dir: {folder} is not a folder")
    everything = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part[0] in ".~" for part in path.relative_to(folder).parts)
    ]
    return data_files_among(everything, folder, settings, split)


def data_files_among(
    everything: list[Path], folder: Path, settings: Settings, split: str
) -> list[Path]:
    """By their names alone, so the files need not be here."""
    files = _data_among(everything, settings)
    key = "dataset.held_out" if split == settings.held_out_split else "dataset.split"
    chosen = _of_split(files, folder, split, key)
    if passed := sorted(set(filter(format_of, everything)) - set(chosen)):
        log.info("Passing over %d file(s): %s", len(passed), ", ".join(p.name for p in passed[:5]))
    return chosen


def _data_among(everything: list[Path], settings: Settings) -> list[Path]:
    if len(everything) == 1 and (settings.source or format_of(everything[0])):
        return everything
    files = [
        path
        for path in everything
        if not _METADATA.fullmatch(path.name)
        if format_of(path) or path.suffix.lower() in _UNREADABLE
        if settings.source in (None, format_of(path))
    ]
    if any(format_of(path) not in ("text", None) for path in files):
        # Beside other data, a text file is a note unless it is named for a split.
        files = [p for p in files if format_of(p) != "text" or p.stem.lower() in _SPLIT_OF_WORD]
    if not any(map(format_of, files)):
        found = ", ".join(path.name for path in everything[:5]) or "nothing"
        raise StepError(f"the dataset has no {settings.source or FORMATS} file; it has {found}")
    twins: dict[Path, Path] = {}
    for path in sorted(files, key=lambda path: _PREFERENCE.index(format_of(path))):
        twins.setdefault(_without_endings(path), path)
    return sorted(twins.values())


def _without_endings(path: Path) -> Path:
    unpacked = path.with_suffix("") if path.suffix.lower() in _UNREADABLE else path
    return unpacked.with_suffix("") if format_of(unpacked) else unpacked


def _matching(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).is_file():
        return [folder / pattern]
    # Path.glob refuses the absolute patterns that Kubeflow's SDK sends.
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    if not (files := [folder / name for name in sorted(names) if (folder / name).is_file()]):
        raise StepError(f'dataset.data_files: no file in {folder} matches "{pattern}"')
    return files


def _of_split(files: list[Path], folder: Path, split: str, key: str) -> list[Path]:
    """As on the Hub, a word in a file's name, or else in its nearest folder's, names its split."""
    wanted = _SPLIT_OF_WORD.get(split.lower(), split.lower())
    words = {wanted: wanted} | _SPLIT_OF_WORD
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?:set|data)?(?![a-z])")

    def split_of(file: Path) -> str | None:
        parts = reversed(file.relative_to(folder).parts)
        spaced = (re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower() for part in parts)
        found = next(filter(None, map(pattern.search, spaced)), None)
        return words[found[1]] if found else None

    if named := [file for file in files if split_of(file) == wanted]:
        sets = {m[1] for f in named if (m := _SHARD.match(str(f.relative_to(folder))))}
        if len(sets) > 1:
            fix = f"choose one, as in dataset.data_files={min(sets)}-*"
            raise StepError(f"the dataset has several parts, {', '.join(sorted(sets)[:10])}; {fix}")
        return named
    unnamed = files if len(files) == 1 else [file for file in files if not split_of(file)]
    if wanted != "train" or not unnamed:
        names = ", ".join(file.name for file in files[:5])
        raise StepError(f'{key}: no file is named for "{split}"; there are {names}')
    return unnamed
