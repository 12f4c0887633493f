"""Shunter's own engine: a transformers model under FSDP, tensor and pipeline parallelism."""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from shunter.training.fit import describe_execution
from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.checkpoint.saved_state import (
    MOMENTS,
    WEIGHT,
    BlockWriter,
    SavedState,
    block_key,
)
from shunter_steps.core.checksums import hash_shards
from shunter_steps.core.step import is_out_of_memory, log
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.data.sampler import micro_batches
from shunter_steps.data.store import Example, count_targets
from shunter_steps.models.attention import use_newest_flash
from shunter_steps.models.build import compute_dtype, load_model
from shunter_steps.models.generation import generate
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
from shunter_steps.trainer.execution import after_out_of_memory
from shunter_steps.trainer.session import BackgroundWrite


class LoopEngine:
    """The `Engine` of the finetune and pretrain runtimes."""

    peak_tflops = None
    model: Any
    accuracy: float | None = None
    """The token accuracy that the last evaluation found."""

    def __init__(self, run: Run, world: World) -> None:
        self._run, self._objective, self._world = run, run.objective, world
        self._settings, self._writer = run.objective.settings, BlockWriter(world)

    def load(self, checkpoint: Checkpoint | None) -> None:
        settings, workspace = self._settings, self._objective.workspace
        saved = SavedState(checkpoint) if checkpoint else None
        weights = partial(saved.read, WEIGHT) if saved else None
        adjustments = Adjustments.read(workspace.prepared)
        world, execution = self._world, self._run.workload.execution
        if world.device.type == "cuda":
            use_newest_flash(world.device)
        self.model = load_model(workspace.model, settings, world, weights, adjustments, execution)
        if compiler := self.model.runner.compiler:
            compiler.load_cache(workspace.tuning / f"compiled-rank-{world.rank}")
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},  # norms, biases
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, settings.adam_beta2), fused=True)
        count = sum(parameter.numel() for parameter in trained)
        log_start(self._world, f"{count:,} parameters", self._run.summary(self._run.workload.dtype))
        if world.rank == 0:
            log.info("Training with up to %s", describe_execution(self._run.workload))
        if checkpoint and saved:
            self._load_moments(saved, checkpoint.step)

    def train_step(self, step: int, batch: Sequence[Example], lr: float) -> tuple[float, float]:
        settings, world = self._settings, self._world
        normalizer = self._objective.normalizer(batch)

        def passes() -> torch.Tensor:
            world.seed_step(settings.seed, step)
            # FSDP averages over the replicas, and we want their sum.
            return self._schedule(batch).train(world.replicas / normalizer)

        loss = world.total(self._until_it_fits(passes)) / normalizer
        grad_norm = finish_gradients(self.model, settings.clip_grad_norm, world)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        if world.device.type == "cuda":
            torch.cuda.synchronize()  # or the update's time would count toward the next step
        if compiler := self.model.runner.compiler:
            compiler.save_cache()
        return loss, grad_norm

    def evaluate(self) -> float:
        world, normalizer, targets = self._world, 0.0, 0
        totals = torch.zeros(2, dtype=torch.float64, device=world.device)
        with self._evaluating():
            for batch in self._objective.held_out.batched(self._settings.global_batch_size):
                normalizer += self._objective.normalizer(batch)
                targets += count_targets(batch)
                totals += self._until_it_fits(partial(self._held_out_totals, batch))
                heartbeat.beat()
        loss, correct = map(world.total, totals)
        self.accuracy = correct / targets
        return loss / normalizer

    def generate(
        self, prompts: Sequence[Sequence[int]], limit: int, stop_tokens: Collection[int]
    ) -> list[list[int]]:
        dtype = compute_dtype(self._settings, self._world)
        with self._evaluating():
            return generate(self.model, prompts, limit, stop_tokens, dtype, self._world)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Replace the trained weights with a checkpoint's, after the last step."""
        saved = SavedState(checkpoint)
        for name, parameter, shard in self._trained(replicas=True):
            local(parameter.detach()).copy_(saved.read(WEIGHT, name, shard))
            heartbeat.beat()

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
        workload, compiler = self._run.workload, self.model.runner.compiler
        execution = {
            "tokens_per_pass": workload.execution.tokens_per_pass,
            "recomputed_layers": workload.execution.recomputed_layers,
            "compiled_graphs": self._world.largest(compiler.graphs if compiler else 0),
        }
        return self._run.summary(workload.dtype) | self._run.memory(self._world) | execution

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad():
            yield
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # only a backward pass does so for all
        self.model.train()

    def _held_out_totals(self, batch: Sequence[Example]) -> torch.Tensor:
        return self._schedule(batch).evaluate()

    def _schedule(self, batch: Sequence[Example]) -> PipelineSchedule:
        """The passes over this replica's share of a global batch."""
        settings, world, workload = self._settings, self._world, self._run.workload
        lengths = [len(example.tokens) for example in batch]
        limits = (settings.batch_size, workload.execution.tokens_per_pass)
        shares = micro_batches(lengths, world.replica, world.replicas, *limits)
        batches = [[batch[position] for position in share] for share in shares]
        dtype = compute_dtype(settings, world)
        return PipelineSchedule(self.model, self._objective.loss, batches, dtype, world, workload)

    def _until_it_fits(self, passes: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run the passes. If memory runs out, start over with smaller ones."""
        while True:
            try:
                return passes()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                workspace = self._objective.workspace
                workload = after_out_of_memory(error, self._run.workload, workspace, self._world)
            self._run = replace(self._run, workload=workload)
            self.model.runner.recompute(
                workload.execution.recomputed_layers / workload.shape.layers
            )
            self._optimizer.zero_grad()
            gc.collect()  # the traceback's frames held the activations
            torch.cuda.empty_cache()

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
