"""Writes `model/` and `adapter/`, holding one file of weights in memory at a time."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from shunter_steps.base_weights import BaseWeights
from shunter_steps.step import ProgressLog
from shunter_steps.trained_weights import TrainedWeights
from shunter_steps.workspace import Workspace

ELEMENTS_PER_FILE = 500_000_000  # 2 GB in fp32, the precision in which they are read
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_ADAPTER_CONFIG = "adapter_config.json"

Tensors = dict[str, torch.Tensor]


def write_adapter(workspace: Workspace, trained: TrainedWeights, folder: Path) -> None:
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": tensor
        for name, tensor in trained.read(list(trained.shapes)).items()
    }
    _save(tensors, folder / "adapter_model.safetensors")
    shutil.copyfile(workspace.trained / _ADAPTER_CONFIG, folder / _ADAPTER_CONFIG)


def write_model(workspace: Workspace, trained: TrainedWeights, folder: Path) -> None:
    """A LoRA adapter is merged in, and kept out of this folder or it would be applied twice."""
    dtype = _DTYPES[trained.summary["dtype"]]
    shapes: Mapping[str, tuple[int, ...]] = trained.shapes
    read: Callable[[list[str]], Tensors] = trained.read
    if trained.summary["method"] == "lora":
        merged = _MergedWeights(workspace, trained)
        shapes, read = merged.shapes, merged.read

    groups = list(_file_groups(shapes))
    progress = ProgressLog(len(groups), "files")
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(groups, 1):
        part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        tensors = {name: t.to(getattr(torch, dtype)) for name, t in read(names).items()}
        _save(tensors, folder / f"model{part}.safetensors")
        weight_map |= dict.fromkeys(names, f"model{part}.safetensors")
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        progress.report(number)
        del tensors
    if len(groups) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    # transformers loads in the dtype that this names, and would round fp32 weights to the base's.
    config = json.loads((workspace.model / "config.json").read_bytes())
    config |= {"dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


class _MergedWeights:
    def __init__(self, workspace: Workspace, trained: TrainedWeights) -> None:
        config = json.loads((workspace.trained / _ADAPTER_CONFIG).read_bytes())
        self._scale = config["lora_alpha"] / config["r"]
        self._adapter = trained.read(list(trained.shapes))
        self._base = BaseWeights(workspace.model)
        self.shapes = self._base.shapes
        self._adapted = {}
        for name, down in self._adapter.items():
            if module := name.rpartition(".lora_A.")[0]:
                up = self._adapter[name.replace(".lora_A.", ".lora_B.")]
                stored = self._base.stored_name([f"{module}.weight"], (len(up), down.shape[1]))
                self._adapted[stored] = up, down

    def read(self, names: list[str]) -> Tensors:
        tensors = {name: self._base.read(name).float() for name in names}
        for name in tensors.keys() & self._adapted.keys():
            tensors[name].addmm_(*self._adapted[name], alpha=self._scale)
        return tensors


def _file_groups(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[list[str]]:
    group: list[str] = []
    elements = 0
    for name, shape in shapes.items():
        size = torch.Size(shape).numel()
        if group and elements + size > ELEMENTS_PER_FILE:
            yield group
            group, elements = [], 0
        group.append(name)
        elements += size
    yield group


def _save(tensors: Tensors, path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
