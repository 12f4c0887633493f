"""Builds the model empty, shards it, and has each process read only its own shard."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shunter.api.settings import Settings
from shunter_steps import nf4
from shunter_steps.architecture import check_trainable, empty_model, parameter_names
from shunter_steps.base_weights import BaseWeights
from shunter_steps.train.packing import ATTENTION
from shunter_steps.train.world import World
from shunter_steps.trained_weights import adapter_config


def load_model(folder: Path, settings: Settings, dtype: torch.dtype, world: World) -> Any:
    """Trained parameters are kept in fp32, and computed with in `dtype`."""
    model = empty_model(folder)
    check_trainable(model, folder, settings)
    model.config._attn_implementation = ATTENTION
    if settings.uses_lora:
        from peft import (
            LoraConfig,
            inject_adapter_in_model,
        )  # takes seconds, so only when it is needed

        config = LoraConfig(**adapter_config(settings))
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    if settings.enable_activation_checkpointing:
        model.activation_checkpointing_enable(
            activation_checkpointing_kwargs={"use_reentrant": False}
        )
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    if settings.quantize_base:
        for name, layer in nf4.quantized_layers(model).items():
            model.set_submodule(name, nf4.NF4Linear(layer, dtype))
    if world.size > 1 or dtype != torch.float32:
        _shard(model, dtype, world)
    _fill(model, _InitialWeights(model, BaseWeights(folder), settings, world.device), world)
    return model.train()


def _shard(model: Any, dtype: torch.dtype, world: World) -> None:
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    layers = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)


def _fill(model: Any, initial: "_InitialWeights", world: World) -> None:
    state: dict[str, torch.nn.Parameter] = {}
    for parameter, names in parameter_names(model).items():
        # FSDP2 cuts the first dimension as torch.chunk does.
        share = math.ceil(len(parameter) / world.size)
        rows = slice(*(min(share * rank, len(parameter)) for rank in (world.rank, world.rank + 1)))
        shard = initial.rows_of(names, tuple(parameter.shape), rows).to(
            world.device, parameter.dtype
        )
        if isinstance(parameter, DTensor):
            shard = DTensor.from_local(
                shard,
                parameter.device_mesh,
                parameter.placements,
                shape=parameter.shape,
                stride=parameter.stride(),
            )
        state |= dict.fromkeys(names, torch.nn.Parameter(shard, parameter.requires_grad))
    model.load_state_dict(state, assign=True, strict=False)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(world.device)


@dataclass(frozen=True)
class _InitialWeights:
    model: Any
    base: BaseWeights
    settings: Settings
    device: torch.device

    def rows_of(self, names: list[str], shape: tuple[int, ...], rows: slice) -> torch.Tensor:
        module, is_magnitude, _ = names[0].partition(".lora_magnitude_vector.")
        if is_magnitude:
            return self._base_rows(module, rows, as_trained=True).square().sum(dim=1).sqrt()
        if ".lora_" in names[0]:
            return _initial_lora(names[0], shape, self.settings.seed)[rows].clone()
        if names[0].endswith(".packed"):
            return nf4.pack(self._base_rows(names[0].removesuffix(".packed"), rows))
        plain_names = [name.replace(".base_layer", "") for name in names]
        return self.base.read(self.base.stored_name(plain_names, shape), rows)

    def _base_rows(self, module: str, rows: slice, *, as_trained: bool = False) -> torch.Tensor:
        layer = self.model.get_submodule(module)
        name = f"{module.removesuffix('.base_layer')}.weight"
        stored = self.base.stored_name([name], (layer.out_features, layer.in_features))
        weight = self.base.read(stored, rows).to(self.device, torch.float32)
        if as_trained and hasattr(layer.base_layer, "packed"):
            return nf4.unpack(nf4.pack(weight), layer.in_features, torch.float32)
        return weight


def _initial_lora(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """peft's distribution, drawn from the seed and the name so that any layout starts alike."""
    weight = torch.zeros(shape)
    if ".lora_A." in name:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
    return weight
