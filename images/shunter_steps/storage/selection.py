"""Which of a source's files to fetch."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePosixPath

from shunter_steps.core.step import StepError
from shunter_steps.storage.source import RemoteFile

# In order of preference. Repositories often hold the same weights in several of these.
_WEIGHT_FORMATS = (
    r"model(-\d+-of-\d+)?\.safetensors",
    r"pytorch_model(-\d+-of-\d+)?\.bin",
    r".*\.safetensors",
    r".*\.(bin|pt|pth|ckpt)",
)
_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".yaml", ".yml")


def without_ignored(files: Sequence[RemoteFile], patterns: str) -> list[RemoteFile]:
    globs = [glob.strip() for glob in patterns.split(",") if glob.strip()]
    return [
        file
        for file in files
        if not any(fnmatch(file.key, glob) or fnmatch(file.path, glob) for glob in globs)
    ]


def model_files(files: Sequence[RemoteFile], address: str) -> list[RemoteFile]:
    """One format of the weights, with the configuration and the tokenizer."""
    for pattern in _WEIGHT_FORMATS:
        if weights := {file.path for file in files if re.fullmatch(pattern, file.path)}:
            break
    else:
        endings = sorted({PurePosixPath(file.path).suffix for file in files} - {""})
        raise StepError(
            f"{address} has no weights in safetensors or PyTorch format "
            f"(its files end in {', '.join(endings) or 'nothing'}); choose a model that has"
        )
    indexes = tuple({f"{PurePosixPath(path).suffix}.index.json" for path in weights})
    return [
        file
        for file in files
        if file.path in weights or file.path.endswith(indexes) or is_companion(file.path)
    ]


def is_companion(path: str) -> bool:
    return path.endswith(_COMPANIONS) and not path.endswith(".index.json")


def check_paths(files: Sequence[RemoteFile]) -> None:
    for file in files:
        path = PurePosixPath(file.path)
        if path.is_absolute() or ".." in path.parts:
            raise StepError(f'"{file.key}" would land outside the download\'s folder; rename it')
