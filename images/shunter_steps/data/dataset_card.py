"""Parses the dataset card of a Hub dataset."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from shunter_steps.core.step import StepError

CARD = "README.md"
MAX_CARD_BYTES = 4 * 2**20
_HEADER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.S)


@dataclass(frozen=True)
class DatasetCard:
    """The configurations that a Hub dataset declares in the YAML header of its README.md."""

    configurations: dict[str, dict[str | None, list[str]]] = field(default_factory=dict)
    """The globs of each configuration and split. Under None, file names decide the split."""

    @classmethod
    def parse(cls, content: bytes) -> "DatasetCard":
        header = _HEADER.match(content.decode("utf-8-sig", "replace"))
        if not header or not re.search("(?m)^configs:", header[1]):
            return cls()
        try:
            listed = yaml.load(header[1], yaml.BaseLoader)["configs"]
            return cls({each.get("config_name", "default"): _splits(each) for each in listed})
        except (yaml.YAMLError, RecursionError, TypeError, KeyError, AttributeError):
            fix = "correct it, or name the files with dataset.data_files"
            raise StepError(f"{CARD} has configs that cannot be read; {fix}") from None


def matches_glob(path: Path, pattern: str | Path) -> bool:
    """Match a path as `glob` does, without looking at the file system."""
    return _matches(path.parts, PurePosixPath(pattern).parts)


def _splits(configuration: dict[str, Any]) -> dict[str | None, list[str]]:
    def globs(value: str | list[str]) -> list[str]:
        directory = PurePosixPath(configuration.get("data_dir", ""))
        return [str(directory / glob) for glob in ([value] if isinstance(value, str) else value)]

    if not (files := configuration.get("data_files")):
        return {None: globs("**")}
    if isinstance(files, dict):
        return {split: globs(paths) for split, paths in files.items()}
    if isinstance(files[0], dict):
        return {entry["split"]: globs(entry["path"]) for entry in files}
    return {"train": globs(files)}


def _matches(path: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not path or not pattern:
        return path == pattern
    if pattern[0] == "**":
        rest = tuple(dropwhile("**".__eq__, pattern))
        return not rest or any(_matches(path[skipped:], rest) for skipped in range(len(path)))
    same = path[0] == pattern[0] or fnmatchcase(path[0], pattern[0])
    return same and _matches(path[1:], pattern[1:])
