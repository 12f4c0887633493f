"""Reads the downloaded weights one tensor, or one slice of a tensor, at a time."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from shunter_steps.core.downloads import download_record, require_unchanged
from shunter_steps.core.step import StepError
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.models.layout import Layout
from shunter_steps.models.model_directory import output_names


class BaseWeights:
    """The text model's parameters in the weight files, with the new rows of `adjustments`."""

    def __init__(self, directory: Path, adjustments: Adjustments | None = None) -> None:
        require_unchanged(directory)
        self._adjustments = adjustments or Adjustments()
        self._files: dict[str, Path] = {}
        stored: dict[str, tuple[int, ...]] = {}
        for path in weight_files(directory):
            try:
                for name, shape in _shapes_in(path).items():
                    self._files[name], stored[name] = path, shape
            except (SafetensorError, OSError, RuntimeError) as error:
                raise StepError(f"the model's {path.name} cannot be read: {error}") from None
        self.layout = Layout(stored)
        self.shapes = self.layout.shapes

    def stored_name(self, names: list[str], shape: tuple[int, ...]) -> str:
        """The one of a parameter's `names` (several, if it is tied) that the files use."""
        # A checkpoint of the model without its head lacks the first part of each name.
        candidates = [*names, *(name.partition(".")[2] for name in names)]
        stored = next((name for name in candidates if name in self.shapes), None)
        if stored is None:
            raise StepError(f"the model's weights lack {names[0]}; use a whole language model")
        if self.shapes[stored] != shape:
            raise StepError(
                f"{stored} has the shape {self.shapes[stored]}, but config.json implies {shape}; "
                "use the model's own config.json"
            )
        return stored

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        tensor = self.layout.read(name, rows, self._stored)
        if name in output_names(self._adjustments.tied):
            put_new_rows(tensor, self._adjustments, rows.start or 0)
        return tensor

    def others(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors beside the text model's, as they are stored."""
        return ((name, self._stored(name, ...)) for name in self.layout.others)

    def _stored(self, name: str, rows: slice | EllipsisType) -> torch.Tensor:
        path = self._files[name]
        if path.suffix != ".safetensors":
            return _mapped(path)[name][rows].clone()
        # Opened anew each time, so that the pages read do not stay in this process's memory.
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_slice(name)[rows]
            return tensor.clone()

    def read_many(self, names: list[str]) -> dict[str, torch.Tensor]:
        return {name: self.read(name) for name in names}


def is_fine_tuned(directory: Path) -> bool:
    """True for an earlier job's model or a merged adapter. In fp32, it may hold a small update."""
    return "trained_from" in download_record(directory)


def put_new_rows(part: torch.Tensor, adjustments: Adjustments, first: int = 0) -> None:
    """Write the new rows into `part`, which holds the output layer's rows from `first` on."""
    for token, row in zip(adjustments.new_tokens, adjustments.new_rows, strict=True):
        if 0 <= token - first < len(part):
            part[token - first] = torch.tensor(row)


def parameter_names(model: torch.nn.Module) -> dict[torch.nn.Parameter, list[str]]:
    """Each parameter's names. A tied parameter has several."""
    names: dict[torch.nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def weight_files(directory: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (directory / name).exists():
            return [directory / name]
        if (index := directory / f"{name}.index.json").exists():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return [directory / shard for shard in sorted(set(shards))]
    raise StepError("the model has no model.safetensors; use a model saved by transformers")


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _mapped(path).items()}
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


@functools.lru_cache(maxsize=1)
def _mapped(path: Path) -> dict[str, torch.Tensor]:
    tensors: dict[str, Any] = torch.load(path, "cpu", mmap=True, weights_only=True)
    return tensors
