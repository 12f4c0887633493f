"""Writes `model/` and `adapter/`, holding one file of weights in memory at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from shunter_steps.download_folder import download_record
from shunter_steps.export.adapter import PEFT_PREFIX, WEIGHTS_FILE, Tensors
from shunter_steps.step import ProgressLog
from shunter_steps.tensor_files import save_tensors
from shunter_steps.workspace import Workspace

ELEMENTS_PER_FILE = 500_000_000  # 2 GB in fp32, the precision in which they are read
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp8": "bfloat16"}


class Weights(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read_many(self, names: list[str]) -> Tensors: ...


def write_adapter(
    workspace: Workspace, adapter: Tensors, config: Mapping[str, Any], folder: Path
) -> None:
    save_tensors(
        {PEFT_PREFIX + name: tensor for name, tensor in adapter.items()}, folder / WEIGHTS_FILE
    )
    origin = download_record(workspace.model)
    address = origin.get("address", str(workspace.model)).removeprefix("file://")
    base = {
        "base_model_name_or_path": origin.get("repository", address),
        "revision": origin.get("revision"),
    }
    whole = {"peft_type": "LORA", "inference_mode": True, **base, **config}
    (folder / "adapter_config.json").write_text(json.dumps(whole, indent=2))


def write_model(workspace: Workspace, weights: Weights, short_dtype: str, folder: Path) -> None:
    dtype = _DTYPES[short_dtype]
    groups = list(_file_groups(weights.shapes))
    progress = ProgressLog(len(groups), "files")
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(groups, 1):
        part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        tensors = {
            name: t.to(getattr(torch, dtype)) for name, t in weights.read_many(names).items()
        }
        save_tensors(tensors, folder / f"model{part}.safetensors")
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


def write_generation_config(workspace: Workspace, stop_tokens: list[int], folder: Path) -> None:
    """A base model stops only at the end of a text, and it has now learnt to end a turn."""
    model = json.loads((workspace.model / "config.json").read_bytes())
    config = {key: value for key, value in model.items() if key.endswith("_token_id")}
    if (own := workspace.model / "generation_config.json").exists():
        config |= json.loads(own.read_bytes())
    config.pop("_from_model_config", None)  # or transformers would go by config.json again
    known = config.get("eos_token_id")
    stops = [*stop_tokens, *(known if isinstance(known, list) else [known])]
    config["eos_token_id"] = [token for token in dict.fromkeys(stops) if token is not None]
    (folder / "generation_config.json").write_text(json.dumps(config, indent=2))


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
