"""torchrun -m shunter_steps.train [key=value ...]"""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from shunter.api.layout import Engine
from shunter.api.parallelism import check_devices
from shunter.api.settings import Settings, parse_settings
from shunter.api.shape import Shape
from shunter_steps.architecture import empty_model
from shunter_steps.corpus_store import open_store
from shunter_steps.fit import check_device, memory_figures, workload_of
from shunter_steps.metrics import MetricsLog
from shunter_steps.step import log, run_step
from shunter_steps.train.data_order import DataOrder
from shunter_steps.train.gradients import is_a_copy
from shunter_steps.train.loop import held_out_loss, train_steps
from shunter_steps.train.model import dtype_name, load_model
from shunter_steps.train.speed import speed_figures
from shunter_steps.train.tensor_parallel import cut_dimension
from shunter_steps.train.world import World, joined_world, real_layout
from shunter_steps.trained_weights import (
    clear_trained,
    describe_run,
    finish_trained,
    part_name,
    save_shards,
)
from shunter_steps.workspace import Workspace


def train(workspace: Workspace, settings: Settings, world: World) -> Any:
    """Returns the trained model."""
    shape = Shape.of(empty_model(workspace.model).config.to_dict())
    layout = real_layout(Engine.LOOP, world.device)
    check_devices(settings, layout)
    world = replace(world, tensor=settings.tensor, pipeline=settings.pipeline)
    store = open_store(workspace.prepared, settings, shape)
    examples, held_out = store.split(settings)
    order, workload = (
        DataOrder(len(examples), settings),
        workload_of(shape, settings, layout, store),
    )
    if world.rank == 0:
        check_device(workload, world.device)

    model = load_model(workspace.model, settings, world)
    summary = describe_run(workload, dtype_name(settings, world), store) | {
        "examples": len(examples)
    }
    heading = (
        "{method}, {dtype}, {device}".format_map(summary) + ", synthetic data" * settings.synthetic
    )
    count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    log.info(
        "Rank %d of %d: training %s parameters (%s)", world.rank, world.size, f"{count:,}", heading
    )
    if (before := held_out_loss(model, held_out, settings, world)) is not None:
        log.info("Before training, the loss on %d held-out examples is %.4f", len(held_out), before)
        summary |= {"held_out_examples": len(held_out), "held_out_loss_before": before}

    steps = train_steps(model, examples, held_out, order, world)
    if world.rank == 0:
        clear_trained(workspace.trained)
        metrics, taken = MetricsLog(workspace, order.steps, synthetic=settings.synthetic), []
        for step in steps:
            metrics.add(asdict(step))
            taken.append(step)
        summary |= metrics.totals | speed_figures(taken, workload, world.device)
    else:
        for _ in steps:
            pass
    memory = memory_figures(workload, world.device)
    summary |= memory | {"peak_memory": world.largest(memory["peak_memory"])}
    if not settings.synthetic:  # nobody wants weights that learnt noise
        save_shards(workspace.trained, dict(_own_tensors(model, world)))
    if world.rank == 0:
        finish_trained(workspace.trained, summary)
    return model


def _own_tensors(model: Any, world: World) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not is_a_copy(name, model, world):
            dimension = cut_dimension(name) if world.tensor > 1 else None
            part = name if dimension is None else part_name(name, dimension, world.tensor_rank)
            yield part, parameter.detach()


def main(workspace: Workspace) -> None:
    settings = parse_settings(sys.argv[1:])
    with joined_world() as world:
        train(workspace, settings, world)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(lambda: main(workspace), workspace.log_file(f"rank-{os.environ.get('RANK', 0)}"))
