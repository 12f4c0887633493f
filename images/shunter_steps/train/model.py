"""Builds the model empty, shards it, and has each process read only its own shard."""

import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shunter.api.settings import Settings
from shunter_steps.architecture import check_trainable, empty_model, parameter_names
from shunter_steps.base_weights import BaseWeights
from shunter_steps.train.packing import ATTENTION
from shunter_steps.train.world import World


def load_model(folder: Path, settings: Settings, dtype: torch.dtype, world: World) -> Any:
    """Trained parameters are kept in fp32, and computed with in `dtype`."""
    model = empty_model(folder)
    check_trainable(model, folder, settings)
    model.config._attn_implementation = ATTENTION
    if settings.uses_lora:
        from peft import inject_adapter_in_model  # takes seconds, so only when it is needed

        inject_adapter_in_model(lora_config(settings), model, low_cpu_mem_usage=True)
    if settings.enable_activation_checkpointing:
        model.activation_checkpointing_enable(
            activation_checkpointing_kwargs={"use_reentrant": False}
        )
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    if world.size > 1 or dtype != torch.float32:
        _shard(model, dtype, world)
    _fill(model, BaseWeights(folder), settings.seed, world)
    return model.train()


def lora_config(settings: Settings) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_modules,
    )


def _shard(model: Any, dtype: torch.dtype, world: World) -> None:
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    layers = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)


def _fill(model: Any, weights: BaseWeights, seed: int, world: World) -> None:
    state: dict[str, torch.nn.Parameter] = {}
    for parameter, names in parameter_names(model).items():
        # FSDP2 cuts the first dimension as torch.chunk does.
        share = math.ceil(len(parameter) / world.size)
        rows = slice(*(min(share * rank, len(parameter)) for rank in (world.rank, world.rank + 1)))
        if ".lora_" in names[0]:
            shard = _initial_lora(names[0], parameter.shape, seed)[rows].clone()
        else:
            plain_names = [name.replace(".base_layer", "") for name in names]
            shard = weights.read(weights.stored_name(plain_names, tuple(parameter.shape)), rows)
        shard = shard.to(world.device, parameter.dtype)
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


def _initial_lora(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """peft's distribution, drawn from the seed and the name so that any layout starts alike."""
    weight = torch.zeros(shape)
    if ".lora_A." in name:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
    return weight
