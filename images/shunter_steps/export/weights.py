"""Writes the weights of `model/` and `adapter/`, holding one file in memory at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file

from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.families import is_multimodal
from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter.training.shape import Shape
from shunter_steps.checkpoint.checkpoints import RECORD, Checkpoint
from shunter_steps.checkpoint.saved_state import SavedState
from shunter_steps.checkpoint.trained_weights import TORCHTUNE_DIR
from shunter_steps.core.downloads import download_record
from shunter_steps.core.step import ProgressLog, StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.models import nf4
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.layout import Layout
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.peft_adapter import ADAPTER_FILE, PEFT_PREFIX, PeftAdapter, Tensors
from shunter_steps.models.rounding import round_stochastically
from shunter_steps.models.tensor_files import Shards, in_files, save_model_files, save_tensors
from shunter_steps.storage.model_source import MERGED_ADAPTER_DIR

ELEMENTS_PER_FILE = 500_000_000  # 2 GB in fp32, the precision in which they are read
_MAGNITUDE = ".lora_magnitude_vector"


class Weights(Protocol):
    """A model's tensors, which are read on demand."""

    shapes: dict[str, tuple[int, ...]]

    def read_many(self, names: list[str]) -> Tensors: ...


def write_adapter(
    workspace: Workspace, tensors: Tensors, config: Mapping[str, Any], directory: Path
) -> None:
    rows, row_keys = _new_rows_in_peft(workspace, config)
    adapter, origin = (
        PeftAdapter({**config, **row_keys}, tensors | rows),
        download_record(workspace.model),
    )
    if "adapter" in origin and "adapter" not in origin["trained_from"]:
        first = PeftAdapter.read(workspace.model / MERGED_ADAPTER_DIR)
        if both := adapter.on_top_of(first):
            adapter, origin = both, origin["trained_from"]
    own, named = adapter.for_peft(is_multimodal(stored_config(workspace.model)))
    save_tensors(_checked(named), directory / ADAPTER_FILE)
    uri = origin.get("address", str(workspace.model))
    if "adapter" not in origin:  # given its path, peft would replace that adapter with this one
        uri = uri.removeprefix("file://")
    base = {
        "base_model_name_or_path": origin.get("repository", uri),
        "revision": origin.get("revision"),
    }
    peft_config = {"peft_type": "LORA", "inference_mode": True, **base, **own}
    if float(peft_config["lora_alpha"]).is_integer():  # Ollama, for one, refuses 16.0
        peft_config["lora_alpha"] = int(peft_config["lora_alpha"])
    (directory / "adapter_config.json").write_text(json.dumps(peft_config, indent=2))


def write_weights(
    weights: Weights, base: BaseWeights | Layout, dtype: str, is_stochastic: bool, directory: Path
) -> None:
    """Write the tensors as `base` stores them, with its others. A new model has only a layout."""
    groups, kind = list(_file_groups(weights.shapes)), getattr(torch, dtype)
    progress = ProgressLog(len(groups), "files")
    layout, exact = (base, set()) if isinstance(base, Layout) else (base.layout, _in_fp32(base))

    def published(names: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights.read_many(names).items():
            own = torch.float32 if name in exact else kind
            tensor = round_stochastically(tensor, own, name) if is_stochastic else tensor.to(own)
            yield from layout.published(name, tensor).items()

    def files() -> Iterator[Tensors]:
        for number, names in enumerate(groups, 1):
            yield _checked(dict(published(names)))
            progress.report(number)
        if layout.others and isinstance(base, BaseWeights):
            yield from in_files(base.others(), 4 * ELEMENTS_PER_FILE)

    save_model_files(files(), directory)


def _in_fp32(base: BaseWeights) -> set[str]:
    """The vectors that a 16-bit model keeps in fp32, as Qwen3.5 does its rates of decay."""
    names = (name for name, shape in base.shapes.items() if len(shape) == 1 or name == EMBEDDINGS)
    found = {name for name in names if base.read(name, slice(1)).dtype == torch.float32}
    return found if EMBEDDINGS in base.shapes and EMBEDDINGS not in found else set()


def _checked(tensors: Tensors) -> Tensors:
    for name, tensor in tensors.items():
        # The minimum and maximum are NaN if any value is, and computing them makes no copy.
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            count = int((~tensor.isfinite()).sum())
            raise StepError(
                f"{name} has {count:,} value(s) that are not finite, so no model was written; "
                "check the base model's weights, or train again with a lower optimizer.lr"
            )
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


def trained_tensors(directory: Path) -> Weights:
    """The trained parameters that Shunter's loop wrote, at its end or in a checkpoint."""
    is_checkpoint = (directory / RECORD).exists()
    return SavedState(Checkpoint.described_in(directory)) if is_checkpoint else Shards(directory)


def read_adapter(workspace: Workspace, engine: str) -> Tensors:
    """Return the adapter's tensors by names such as `model.layers.0.mlp.up_proj.lora_A.weight`."""
    if engine == TorchtuneSpec.name:
        shape = Shape.of(json.loads((workspace.model / "config.json").read_bytes()))
        saved = load_file(workspace.trained / TORCHTUNE_DIR / ADAPTER_FILE)
        return {n.removeprefix(PEFT_PREFIX): _fix_row_order(n, t, shape) for n, t in saved.items()}
    shards = trained_tensors(workspace.trained)
    return {
        name.replace(".default.", ".").replace(f"{_MAGNITUDE}.weight", _MAGNITUDE): tensor
        for name, tensor in shards.read_many(list(shards.shapes)).items()
    }


def _new_rows_in_peft(
    workspace: Workspace, config: Mapping[str, Any]
) -> tuple[Tensors, dict[str, Any]]:
    """Return the tensors and adapter_config.json keys that add the new tokens' output rows."""
    if not (adjustments := Adjustments.read(workspace.prepared)).new_tokens:
        return {}, {}
    if "lm_head" in config["target_modules"]:  # peft wraps a layer only once, and saves it whole
        head = BaseWeights(workspace.model, adjustments).read(HEAD)
        return {"lm_head.base_layer.weight": head}, {}
    layer = "model.embed_tokens" if adjustments.tied else "lm_head"
    rows = {f"{layer}.token_adapter.trainable_tokens_delta": torch.tensor(adjustments.new_rows)}
    return rows, {"trainable_token_indices": {layer.rpartition(".")[2]: adjustments.new_tokens}}


def _fix_row_order(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Fix the order of the query and key rows in an adapter that torchtune saved.

    It interleaves a Llama's rows for its RoPE. When saving, it fails to restore the order of DoRA's
    magnitudes, and "restores" Qwen2's rows, which it never interleaved.
    """
    if ".q_proj." not in name and ".k_proj." not in name:
        return tensor
    if shape.model_type == "llama" and name.endswith(_MAGNITUDE):
        return tensor.view(-1, shape.head_size // 2, 2).transpose(1, 2).flatten()
    if shape.model_type == "qwen2" and ".lora_B." in name:
        heads = tensor.view(-1, 2, shape.head_size // 2, tensor.shape[1])
        return heads.transpose(1, 2).reshape(tensor.shape)
    return tensor


class MergedWeights:
    """The base weights with the adapter merged in. For QLoRA, the dequantized 4-bit weights."""

    def __init__(
        self, workspace: Workspace, adapter: Tensors, config: Mapping[str, Any], quantized: bool
    ) -> None:
        self._adapter = PeftAdapter(config, adapter)
        self._base = BaseWeights(workspace.model, Adjustments.read(workspace.prepared))
        self.shapes = self._base.shapes
        self._modules = {
            self._stored(module, (len(parts["up"]), parts["down"].shape[1])): module
            for module, parts in self._adapter.modules.items()
        }
        self._quantized = self._quantized_names(workspace) if quantized else set()

    def read_many(self, names: list[str]) -> Tensors:
        return {name: self._merged(name) for name in names}

    def _stored(self, module: str, size: tuple[int, ...]) -> str:
        return self._base.stored_name([f"{module}.weight"], size)

    def _quantized_names(self, workspace: Workspace) -> set[str]:
        # transformers takes seconds to import.
        from shunter_steps.models.architecture import empty_model

        layers = nf4.quantized_layers(empty_model(workspace.model))
        return {self._stored(name, tuple(layer.weight.shape)) for name, layer in layers.items()}

    def _merged(self, name: str) -> torch.Tensor:
        weight = self._base.read(name)
        if name in self._quantized:
            weight = nf4.unpack(
                nf4.pack(weight.float()), weight.shape[1], torch.float32
            ).contiguous()
        module = self._modules.get(name)
        return self._adapter.merged(module, weight) if module else weight
