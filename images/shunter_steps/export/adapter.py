"""The trained adapter in peft's terms, from either engine, and its merge into the base."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file

from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.model_files import HEAD
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import TORCHTUNES_FOLDER
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.models import nf4
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.tensor_files import Shards

PEFT_PREFIX = "base_model.model."
WEIGHTS_FILE = "adapter_model.safetensors"
_MAGNITUDE = ".lora_magnitude_vector"

Tensors = dict[str, torch.Tensor]


def read_adapter(workspace: Workspace, engine: str) -> Tensors:
    """By names such as `model.layers.0.mlp.up_proj.lora_A.weight`."""
    if engine == TorchtuneSpec.name:
        shape = Shape.of(json.loads((workspace.model / "config.json").read_bytes()))
        saved = load_file(workspace.trained / TORCHTUNES_FOLDER / WEIGHTS_FILE)
        return {n.removeprefix(PEFT_PREFIX): _mended(n, t, shape) for n, t in saved.items()}
    shards = Shards(workspace.trained)
    return {
        name.replace(".default.", ".").replace(f"{_MAGNITUDE}.weight", _MAGNITUDE): tensor
        for name, tensor in shards.read_many(list(shards.shapes)).items()
    }


def new_rows_in_peft(
    workspace: Workspace, config: Mapping[str, Any]
) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the keys of adapter_config.json that give the base its new output rows."""
    if not (adjustments := Adjustments.read(workspace.prepared)).new_tokens:
        return {}, {}
    if "lm_head" in config["target_modules"]:  # peft wraps a layer only once, and saves it whole
        head = BaseWeights(workspace.model, adjustments).read(HEAD)
        return {"lm_head.base_layer.weight": head}, {}
    layer = "model.embed_tokens" if adjustments.tied else "lm_head"
    rows = {f"{layer}.token_adapter.trainable_tokens_delta": torch.tensor(adjustments.new_rows)}
    return rows, {"trainable_token_indices": {layer.rpartition(".")[2]: adjustments.new_tokens}}


def _mended(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """torchtune interleaves the rows of a Llama's queries and keys, for its RoPE. When it saves an
    adapter, it forgets to put DoRA's magnitudes back, and puts back Qwen2's, which it never moved.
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
    """A QLoRA adapter learnt to suit the 4-bit weights, so it is merged into those, unpacked."""

    def __init__(
        self, workspace: Workspace, adapter: Tensors, config: Mapping[str, Any], quantized: bool
    ) -> None:
        self._adapter, self._scale = adapter, config["lora_alpha"] / config["r"]
        self._base = BaseWeights(workspace.model, Adjustments.read(workspace.prepared))
        self.shapes = self._base.shapes
        self._modules: dict[str, str] = {}
        for module in {name.partition(".lora_")[0] for name in adapter}:
            up, down = self._halves(module)
            self._modules[self._stored(module, (len(up), down.shape[1]))] = module
        self._quantized = self._quantized_names(workspace) if quantized else set()

    def read_many(self, names: list[str]) -> Tensors:
        return {name: self._merged(name) for name in names}

    def _stored(self, module: str, size: tuple[int, ...]) -> str:
        return self._base.stored_name([f"{module}.weight"], size)

    def _halves(self, module: str) -> list[torch.Tensor]:
        return [self._adapter[f"{module}.lora_{half}.weight"] for half in "BA"]

    def _quantized_names(self, workspace: Workspace) -> set[str]:
        from shunter_steps.models.architecture import (
            empty_model,
        )  # transformers takes seconds to load

        layers = nf4.quantized_layers(empty_model(workspace.model))
        return {self._stored(name, tuple(layer.weight.shape)) for name, layer in layers.items()}

    def _merged(self, name: str) -> torch.Tensor:
        weight = self._base.read(name).float()
        if name in self._quantized:
            weight = nf4.unpack(nf4.pack(weight), weight.shape[1], torch.float32).contiguous()
        if module := self._modules.get(name):
            up, down = self._halves(module)
            weight.addmm_(up.float(), down.float(), alpha=self._scale)
            if (magnitude := self._adapter.get(module + _MAGNITUDE)) is not None:
                weight *= (magnitude.float() / weight.norm(dim=1))[:, None]
        return weight
