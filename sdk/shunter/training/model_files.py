"""Reads a model's config.json and safetensors files without torch or numpy."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunter.api.errors import InvalidInput
from shunter.training.families import is_tied

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LONGEST_HEADER = 100_000_000  # safetensors reads no more
TEXT_PREFIXES = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
}
"""How multimodal checkpoints begin the text model's names, and how that model itself does."""
_LONGEST_CONFIG = 2**20
_CHUNK = 2**22


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in a safetensors file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, _CHUNK):
                yield file.read(min(_CHUNK, self.size - start))

    def rows(self, indexes: list[int]) -> Iterator[bytes]:
        width = self.size // math.prod(self.shape[:1])
        with self.path.open("rb") as file:
            for index in indexes:
                file.seek(self.offset + index * width)
                yield file.read(width)


def find_model(directory: Path, field: str = "MODEL") -> Path:
    """Return `directory` if it is a model or an adapter, or else the one in a job's results."""
    for place in (directory / "model", directory, directory / "adapter"):
        if is_adapter(place) or (place / "config.json").is_file():
            return place
    fix = "name a job's results, which `shunter results NAME DIR` fetches, or hf://owner/name"
    raise InvalidInput(field, f"{directory} holds no model or adapter; {fix}")


def is_adapter(directory: Path) -> bool:
    return (directory / "adapter_config.json").is_file()


def read_config(path: Path) -> dict[str, Any]:
    """A config.json as transformers interprets it, given the weights beside it.

    transformers does not tie an output layer that the weights hold with values of its own.
    """
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_LONGEST_CONFIG))
        if not isinstance(config, dict):
            raise ValueError("it is not a mapping")
    except (OSError, ValueError, RecursionError) as error:
        problem = f"cannot be read as a model's config.json ({error})"
        raise InvalidInput(str(path), problem) from None
    if path.name == "config.json" and is_tied(config) and has_own_head(path.parent):
        config["tie_word_embeddings"] = False
    return config


def text_name(stored: str) -> str:
    """A tensor's name in the text model alone."""
    prefix = next(filter(stored.startswith, TEXT_PREFIXES), None)
    return TEXT_PREFIXES[prefix] + stored.removeprefix(prefix) if prefix else stored


def has_own_head(directory: Path) -> bool:
    """True if the safetensors hold an output layer that is not a copy of the embeddings."""
    tensors = stored_tensors(directory)
    embeddings, head = tensors.get(EMBEDDINGS), tensors.get(HEAD)
    if not embeddings or not head:
        return False
    if (embeddings.dtype, embeddings.size) != (head.dtype, head.size):
        return True
    return any(a != b for a, b in zip(embeddings.chunks(), head.chunks(), strict=True))


def stored_tensors(directory: Path) -> dict[str, StoredTensor]:
    """The tensors of the model in `directory` by `text_name`. Empty without safetensors."""
    path = directory / "model.safetensors"
    tensors: dict[str, StoredTensor] = {}
    try:
        paths = [path] if path.exists() else []
        if not paths and (path := directory / "model.safetensors.index.json").exists():
            names = set(json.loads(path.read_bytes())["weight_map"].values())
            paths = [directory / name for name in sorted(names)]
        for path in paths:
            tensors |= _tensors_in(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = f"cannot be read ({error}); copy the model again"
        raise InvalidInput(f"the model's {path.name}", problem) from None
    return tensors


def _tensors_in(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > LONGEST_HEADER:
            raise ValueError("it is not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        found = StoredTensor(path, entry["dtype"], shape, 8 + length + start, end - start)
        tensors[text_name(name)] = found
    return tensors
