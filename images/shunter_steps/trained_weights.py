"""What the trainer hands to the exporter: the parameters that it changed, still in shards."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from shunter_steps.workspace import read_record, write_record

_RECORD, _SHARDS = "training.json", "shards"


def clear_trained(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def save_shards(folder: Path, model: torch.nn.Module) -> None:
    """Every rank calls this, and writes only what it holds."""
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    dcp.save(trained, checkpoint_id=folder / _SHARDS)  # type: ignore[attr-defined]


def finish_trained(folder: Path, summary: dict[str, Any]) -> None:
    write_record(folder / _RECORD, summary)


class TrainedWeights:
    def __init__(self, folder: Path) -> None:
        self.summary = read_record(folder / _RECORD, "the trainer")
        self._folder = folder / _SHARDS
        entries = dcp.FileSystemReader(self._folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
        self.shapes = {
            name: entry.size
            for name, entry in entries.items()
            if isinstance(entry, TensorStorageMetadata)
        }

    def read(self, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {name: torch.empty(self.shapes[name]) for name in names}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "single process"
            dcp.load(tensors, checkpoint_id=self._folder, no_dist=True)  # type: ignore[attr-defined]
        return tensors
