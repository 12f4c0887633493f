"""Shunter's own engine: a transformers model under FSDP, tensor and pipeline parallelism."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.checkpoint.saved_state import (
    MOMENTS,
    WEIGHT,
    BlockWriter,
    SavedState,
    block_key,
)
from shunter_steps.core.checksums import hash_shards
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.data.sampler import micro_batches
from shunter_steps.data.store import Example
from shunter_steps.models.build import compute_dtype, load_model
from shunter_steps.models.parallel import (
    Shard,
    is_replica,
    local,
    placed_like,
    tensor_shard_dimension,
    whole_names,
)
from shunter_steps.models.pipeline import PipelineSchedule, finish_gradients
from shunter_steps.models.tensor_files import part_name, save_shards
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.engine import Run, log_start
from shunter_steps.trainer.session import BackgroundWrite


class LoopEngine:
    """The `Engine` of the finetune and pretrain runtimes."""

    peak_tflops = None
    model: Any

    def __init__(self, run: Run, world: World) -> None:
        self._run, self._objective, self._world = run, run.objective, world
        self._settings, self._writer = run.objective.settings, BlockWriter(world)

    def load(self, checkpoint: Checkpoint | None) -> None:
        settings, workspace = self._settings, self._objective.workspace
        saved = SavedState(checkpoint) if checkpoint else None
        weights = partial(saved.read, WEIGHT) if saved else None
        adjustments = Adjustments.read(workspace.prepared)
        self.model = load_model(workspace.model, settings, self._world, weights, adjustments)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},  # norms, biases
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, settings.adam_beta2), fused=True)
        count = sum(parameter.numel() for parameter in trained)
        log_start(self._world, f"{count:,} parameters", self._run.summary(self._run.workload.dtype))
        if checkpoint and saved:
            self._load_moments(saved, checkpoint.step)

    def train_step(self, step: int, batch: Sequence[Example], lr: float) -> tuple[float, float]:
        settings, world = self._settings, self._world
        world.seed_step(settings.seed, step)
        lengths = [len(example.tokens) for example in batch]
        shares = micro_batches(lengths, world.replica, world.replicas, settings.batch_size)
        schedule = self._schedule([[batch[position] for position in share] for share in shares])
        normalizer = self._objective.normalizer(batch)
        # FSDP averages over the replicas, and we want their sum.
        loss = world.total(schedule.train(world.replicas / normalizer)) / normalizer
        grad_norm = finish_gradients(self.model, settings.clip_grad_norm, world)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        if world.device.type == "cuda":
            torch.cuda.synchronize()  # or the update's time would count toward the next step
        return loss, grad_norm

    def evaluate(self) -> float:
        world, normalizer = self._world, 0.0
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        self.model.eval()
        with torch.no_grad():
            for batch in self._objective.held_out.batched(
                self._settings.batch_size * world.replicas
            ):
                normalizer += self._objective.normalizer(batch)
                total += self._schedule([batch[world.replica :: world.replicas]]).evaluate()
                heartbeat.beat()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # without a backward pass, the embeddings stay gathered
        self.model.train()
        return world.total(total) / normalizer

    def save(self, directory: Path) -> BackgroundWrite | None:
        blocks = {}
        for name, parameter, shard in self._trained(replicas=False):
            moments = {kind: self._optimizer.state[parameter][kind] for kind in MOMENTS}
            for kind, tensor in {WEIGHT: parameter, **moments}.items():
                if (block := local(tensor.detach())).numel():
                    blocks[block_key(kind, name, shard)] = block
        return self._writer.save(directory, blocks)

    def export(self, directory: Path) -> None:
        world, tensors = self._world, {}
        for name, parameter, _ in self._trained(replicas=False):
            dimension = tensor_shard_dimension(name, self.model, world)
            key = name if dimension is None else part_name(name, dimension, world.tensor_rank)
            tensors[key] = parameter.detach()
        save_shards(directory, tensors)
        hash_shards(directory, world.rank)
        world.barrier()

    def summary(self) -> dict[str, Any]:
        return self._run.summary(self._run.workload.dtype) | self._run.memory(self._world)

    def _schedule(self, batches: Sequence[Sequence[Example]]) -> PipelineSchedule:
        dtype = compute_dtype(self._settings, self._world)
        return PipelineSchedule(self.model, self._objective.loss, batches, dtype, self._world)

    def _trained(self, *, replicas: bool) -> Iterator[tuple[str, torch.Tensor, Shard]]:
        """This rank's trained parameters, with or without those that another rank saves."""
        model, world = self.model, self._world
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and (replicas or not is_replica(name, model, world)):
                shard = Shard.of(parameter, world, tensor_shard_dimension(name, model, world))
                yield whole_names(name, model)[0], parameter, shard

    def _load_moments(self, saved: SavedState, step: int) -> None:
        for name, parameter, shard in self._trained(replicas=True):
            state = self._optimizer.state[parameter]
            state["step"] = torch.tensor(float(step), device=self._world.device)
            for kind in MOMENTS:
                state[kind] = placed_like(parameter, saved.read(kind, name, shard), self._world)
            heartbeat.beat()
