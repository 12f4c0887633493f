"""Writes the weights of `model/` and `adapter/`, holding one file in memory at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from shunter_steps.core.downloads import download_record
from shunter_steps.core.step import ProgressLog, StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.export.adapter import PEFT_PREFIX, WEIGHTS_FILE, Tensors, new_rows_in_peft
from shunter_steps.models.tensor_files import save_tensors

ELEMENTS_PER_FILE = 500_000_000  # 2 GB in fp32, the precision in which they are read
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp8": "bfloat16"}


class Weights(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read_many(self, names: list[str]) -> Tensors: ...


def write_adapter(
    workspace: Workspace, adapter: Tensors, config: Mapping[str, Any], folder: Path
) -> None:
    rows, row_keys = new_rows_in_peft(workspace, config)
    tensors = {PEFT_PREFIX + name: tensor for name, tensor in (adapter | rows).items()}
    _save_finite(tensors, folder / WEIGHTS_FILE)
    origin = download_record(workspace.model)
    address = origin.get("address", str(workspace.model)).removeprefix("file://")
    base = {
        "base_model_name_or_path": origin.get("repository", address),
        "revision": origin.get("revision"),
    }
    whole = {"peft_type": "LORA", "inference_mode": True, **base, **config, **row_keys}
    if float(whole["lora_alpha"]).is_integer():  # Ollama, for one, refuses 16.0
        whole["lora_alpha"] = int(whole["lora_alpha"])
    (folder / "adapter_config.json").write_text(json.dumps(whole, indent=2))


def write_weights(weights: Weights, dtype: str, folder: Path) -> None:
    groups = list(_file_groups(weights.shapes))
    progress = ProgressLog(len(groups), "files")
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(groups, 1):
        part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        tensors = {
            name: t.to(getattr(torch, dtype)) for name, t in weights.read_many(names).items()
        }
        _save_finite(tensors, folder / f"model{part}.safetensors")
        weight_map |= dict.fromkeys(names, f"model{part}.safetensors")
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        progress.report(number)
        del tensors
    if len(groups) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _save_finite(tensors: Tensors, path: Path) -> None:
    for name, tensor in tensors.items():
        # Both ends are NaN if any value is, and finding them makes no copy.
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            count = int((~tensor.isfinite()).sum())
            raise StepError(
                f"{name} has {count:,} value(s) that are not finite, so no model was written; "
                "check the base model's weights, or train again with a lower optimizer.lr"
            )
    save_tensors(tensors, path)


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
