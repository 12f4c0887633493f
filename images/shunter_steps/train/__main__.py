"""torchrun -m shunter_steps.train [key=value ...]"""

import os
import sys
from dataclasses import asdict
from typing import Any

import torch

from shunter.api.layout import Engine
from shunter.api.settings import Settings, parse_settings
from shunter.api.shape import Shape
from shunter_steps.architecture import empty_model
from shunter_steps.fit import check_device, memory_figures, workload_of
from shunter_steps.metrics import MetricsLog
from shunter_steps.step import log, run_step
from shunter_steps.token_store import TokenStore
from shunter_steps.train.data_order import DataOrder
from shunter_steps.train.loop import held_out_loss, train_steps
from shunter_steps.train.model import load_model
from shunter_steps.train.world import World, joined_world, real_layout
from shunter_steps.trained_weights import clear_trained, describe_run, finish_trained, save_shards
from shunter_steps.workspace import Workspace


def train(workspace: Workspace, settings: Settings, world: World) -> Any:
    """Returns the trained model."""
    store = TokenStore(workspace.prepared)
    examples, held_out = store.split(settings)
    order = DataOrder(len(examples), settings)
    shape = Shape.of(empty_model(workspace.model).config.to_dict())
    workload = workload_of(shape, settings, real_layout(Engine.LOOP, world.device), store)
    if world.rank == 0:
        check_device(workload, world.device)

    dtype = settings.dtype or ("bf16" if world.device.type == "cuda" else "fp32")
    compute_dtype = torch.bfloat16 if dtype == "bf16" else torch.float32
    model = load_model(workspace.model, settings, compute_dtype, world)
    summary = describe_run(workload, dtype, store) | {
        "examples": len(examples),
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }
    heading = "training {trained_parameters:,} parameters ({method}, {dtype}, {device})"
    log.info("Rank %d of %d: %s", world.rank, world.size, heading.format_map(summary))
    if (before := held_out_loss(model, held_out, settings, world)) is not None:
        log.info("Before training, the loss on %d held-out examples is %.4f", len(held_out), before)
        summary |= {"held_out_examples": len(held_out), "held_out_loss_before": before}

    steps = train_steps(model, examples, held_out, order, world)
    if world.rank == 0:
        clear_trained(workspace.trained)
        metrics = MetricsLog(workspace, order.steps)
        for step in steps:
            metrics.add(asdict(step))
        summary |= metrics.totals
    else:
        for _ in steps:
            pass
    world.barrier()
    save_shards(workspace.trained, model)
    if world.rank == 0:
        finish_trained(workspace.trained, summary | memory_figures(workload, world.device))
    return model


def main(workspace: Workspace) -> None:
    settings = parse_settings(sys.argv[1:])
    with joined_world() as world:
        train(workspace, settings, world)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(lambda: main(workspace), workspace.log_file(f"rank-{os.environ.get('RANK', 0)}"))
