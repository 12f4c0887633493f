"""The optimizer steps."""

import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from shunter.training.settings import Settings
from shunter_steps.data.sampler import DataOrder, micro_batches
from shunter_steps.data.store import Example, Examples
from shunter_steps.models.build import compute_dtype
from shunter_steps.models.gradients import finish_gradients
from shunter_steps.models.pipeline import Pass
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.telemetry.metrics import StepMetrics
from shunter_steps.trainer.figures import check_finite, count_targets, step_metrics
from shunter_steps.trainer.schedule import learning_rate


def train_steps(
    model: Any,
    optimizer: torch.optim.Optimizer,
    data: tuple[Examples, Examples],
    order: DataOrder,
    world: World,
    first_step: int = 1,
) -> Iterator[StepMetrics]:
    """`data` is what to train on, and what is held out."""
    settings, (store, held_out) = order.settings, data
    for step in range(first_step, order.steps + 1):
        started = time.perf_counter()
        batch = [store[index] for index in order.batch(step)]
        loss = _accumulate(model, batch, count_targets(batch), step, settings, world)
        grad_norm = finish_gradients(model, settings.clip_grad_norm, world)
        check_finite(step, loss, grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = rate = learning_rate(settings, step, order.steps)
        optimizer.step()
        optimizer.zero_grad()
        if world.device.type == "cuda":
            torch.cuda.synchronize()  # or the update would count towards the next step
        figures = step_metrics(order, step, batch, started, loss=loss, lr=rate, grad_norm=grad_norm)
        if order.evaluates_after(step):
            figures = replace(
                figures, held_out_loss=held_out_loss(model, held_out, settings, world)
            )
        yield figures


def held_out_loss(model: Any, examples: Examples, settings: Settings, world: World) -> float | None:
    """The mean over all of their target tokens, without dropout. None if there are none."""
    if not len(examples):
        return None
    total, targets = torch.zeros((), dtype=torch.float64, device=world.device), 0
    model.eval()
    with torch.no_grad():
        for start in range(0, len(examples), size := settings.batch_size * world.replicas):
            batch = [examples[index] for index in range(start, min(start + size, len(examples)))]
            targets += count_targets(batch)
            share = [batch[world.replica :: world.replicas]]
            total += Pass(model, share, compute_dtype(settings, world), world).evaluate()
            heartbeat.beat()
    if isinstance(model, FSDPModule):
        model.reshard()  # without a backward pass, the embeddings stay gathered
    model.train()
    return world.total(total) / targets


def _accumulate(
    model: Any, batch: list[Example], targets: int, step: int, settings: Settings, world: World
) -> float:
    """Leaves the gradient of the mean loss over all `targets` of the batch, and returns that."""
    lengths = [len(example.tokens) for example in batch]
    # Dropout then repeats on the same layout, with no random state to carry between steps.
    torch.manual_seed(zlib.crc32(f"{step} {world.rank}".encode(), settings.seed))
    shares = micro_batches(lengths, world.replica, world.replicas, settings.batch_size)
    batches = [[batch[position] for position in positions] for positions in shares]
    # FSDP averages over the replicas, and we want their sum.
    total = Pass(model, batches, compute_dtype(settings, world), world).train(
        world.replicas / targets
    )
    return world.total(total) / targets


def optimizer_for(model: Any, settings: Settings) -> torch.optim.AdamW:
    """Norms and biases do not decay. Pre-training's second moment forgets sooner, for spikes."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, settings.adam_beta2), fused=True)
