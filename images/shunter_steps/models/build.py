"""Builds the model on the meta device, shards it, and loads only each rank's own shards."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shunter.training.memory import Execution, dtype_of, has_chunked_loss
from shunter.training.settings import Settings
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.models.architecture import check_trainable, empty_model
from shunter_steps.models.attention import ATTENTION
from shunter_steps.models.base_weights import BaseWeights, is_fine_tuned, parameter_names
from shunter_steps.models.compiler import Compiler
from shunter_steps.models.experts import spread_experts
from shunter_steps.models.fused_loss import fuse_loss
from shunter_steps.models.initial_weights import InitialWeights
from shunter_steps.models.kernels import (
    cast_on_use,
    fuse_norms,
    use_fp8,
    use_lean_gating,
)
from shunter_steps.models.layers import LayerRunner
from shunter_steps.models.linear_attention import keep_examples_apart
from shunter_steps.models.lora import add_adapters
from shunter_steps.models.parallel import (
    Shard,
    ShardReader,
    placed_like,
    shard_layers,
    whole_names,
)
from shunter_steps.models.pipeline import keep_own_stage
from shunter_steps.models.rope import choose_factors_by_example
from shunter_steps.models.routing import watch_routers
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat


def compute_dtype(settings: Settings, world: World) -> torch.dtype:
    """The dtype of activations. With fp8, everything but the matmuls is in bf16."""
    in_fp32 = dtype_of(settings, world.device.type == "cuda") == "fp32"
    return torch.float32 if in_fp32 else torch.bfloat16


def load_model(
    directory: Path,
    settings: Settings,
    world: World,
    saved: ShardReader | None = None,
    adjustments: Adjustments | None = None,
    execution: Execution | None = None,
) -> Any:
    """Load the model. Trained parameters are fp32, and are read from `saved` if it is given."""
    model = arranged_model(directory, settings, world, execution)
    base = None if settings.from_scratch else BaseWeights(directory, adjustments)
    dtype = compute_dtype(settings, world) if base and is_fine_tuned(directory) else torch.float32
    _fill(model, InitialWeights(model, base, settings, world.device, dtype), saved, world)
    return model.train()


def arranged_model(
    directory: Path, settings: Settings, world: World, execution: Execution | None = None
) -> Any:
    """This rank's shards of the model, on the meta device. It has its `LayerRunner` as `runner`."""
    execution = execution or Execution(tokens_per_pass=1)
    model, dtype = empty_model(directory), compute_dtype(settings, world)
    check_trainable(model, directory, settings)
    model.config._attn_implementation = ATTENTION
    if settings.uses_lora:
        add_adapters(model, settings, dtype)
    if world.pipeline > 1:
        keep_own_stage(model, world)
    if world.tensor > 1:
        shard_layers(model, world)
    experts = spread_experts(model, world) if world.expert > 1 else []
    if world.context > 1:
        _ = world.context_group  # every rank must make it, and not in the middle of a pass
    watch_routers(model)
    keep_examples_apart(model)
    choose_factors_by_example(model)
    if settings.dtype == "fp8":
        use_fp8(model)
    compiler = Compiler(world.device, bool(settings.compile)) if execution.compiled else None
    if world.is_last_stage and has_chunked_loss(settings):
        fuse_loss(model, compiler)
    use_lean_gating(model)
    fuse_norms(model)
    layers = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
    if world.shards > 1:
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        shard = partial(fully_shard, mesh=world.mesh["data"], mp_policy=precision)
        for module in experts:
            mesh = world.expert_mesh["data"]
            shard(module, mesh=mesh, reshard_after_forward=not execution.keeps_weights)
        for layer in layers:
            shard(layer, reshard_after_forward=not execution.keeps_weights)
        shard(model)
    elif dtype != torch.float32:
        cast_on_use(model, dtype)
    model.runner = LayerRunner(layers, compiler, bool(experts))
    model.runner.recompute(execution.recomputed_layers / model.config.num_hidden_layers)
    return model


def _fill(model: Any, initial: InitialWeights, saved: ShardReader | None, world: World) -> None:
    state: dict[str, torch.nn.Parameter] = {}
    for parameter, names in parameter_names(model).items():
        name = whole_names(names[0], model)[0]
        read = saved if saved and parameter.requires_grad else initial.read
        values = read(name, Shard.of(parameter, world, name, model))
        filled = torch.nn.Parameter(placed_like(parameter, values, world), parameter.requires_grad)
        state |= dict.fromkeys(names, filled)
        heartbeat.beat()
    model.load_state_dict(state, assign=True, strict=False)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(world.device)
