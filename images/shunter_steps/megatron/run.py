"""Runs Megatron-Bridge's `pretrain`, with callbacks that connect it to the training session."""

import logging
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from shunter.training.engines.megatron import MegatronSpec
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import VENDOR_DIR
from shunter_steps.core.checksums import hash_shards
from shunter_steps.core.step import StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.megatron.config import configure, override, resume_from
from shunter_steps.megatron.data import Samples
from shunter_steps.megatron.held_out import held_out_losses
from shunter_steps.megatron.weights import save_weights, start_from_weights
from shunter_steps.models.world import World
from shunter_steps.telemetry.metrics import StepMetrics
from shunter_steps.trainer.engine import Run, log_start
from shunter_steps.trainer.objectives.base import Objective
from shunter_steps.trainer.process import Stopped
from shunter_steps.trainer.session import TrainingSession


def train(workspace: Workspace, settings: Settings, bridge: Any, config: Any, world: World) -> None:
    """Train the model of `bridge`, with a recipe's `config`."""
    shape = Shape.of(bridge.hf_pretrained.to_dict())
    run, world = Run.on_world(workspace, settings, shape, MegatronSpec.name, world)
    order, summary = run.objective.order, run.summary(settings.dtype or "bf16")
    samples = Samples.for_training(run.objective.examples, order)
    configure(config, run.workload, samples, order.steps)
    log_start(world, "with Megatron-Bridge", summary)

    with TrainingSession.begin(workspace, run.workload, order.steps, world) as session:
        if session.resume_from:
            resume_from(config, session.resume_from.directory)
        elif not settings.from_scratch:
            start_from_weights(config, bridge, workspace.model)
        callbacks = Callbacks(session, run.objective, world, bridge)
        logging.getLogger(pretrain.__module__).addFilter(_is_not_a_stop)
        try:
            pretrain(config, forward_step, callbacks=callbacks.manager())
        except SystemExit as ending:
            # Megatron gives up in several places with status 0, which would look like success.
            log.error("Megatron exited with status %s", ending.code or 0)
        if not callbacks.finished:
            raise StepError("Megatron ended before the last step; see why in the lines above")
        session.finish(summary | run.memory(world))


def _is_not_a_stop(record: logging.LogRecord) -> bool:
    """A log filter. `pretrain` logs any exception that passes through it as its own failure."""
    return not (record.exc_info and isinstance(record.exc_info[1], Stopped))


class Callbacks:
    """Megatron's callbacks. They set the learning rate, and record, save and export."""

    def __init__(
        self, session: TrainingSession, objective: Objective, world: World, bridge: Any
    ) -> None:
        self._session, self._objective, self._order = session, objective, objective.order
        self._world, self._bridge = world, bridge
        self._step, self._began, self._lr = session.first_step - 1, 0.0, 0.0
        self.finished = False

    def manager(self) -> Any:
        manager = CallbackManager()
        manager.register("on_train_start", self._start)
        manager.register("on_train_step_start", self._begin_step)
        manager.register("on_train_step_end", self._end_step)
        manager.register("on_checkpoint_save", self._saved)
        manager.register("on_train_end", self._end)
        return manager

    def _start(self, context: Any) -> None:
        # Megatron silently starts over if it finds no checkpoint in the directory.
        if (loaded := context.state.train_state.step) != self._step:
            raise StepError(
                f"Megatron loaded step {loaded} from the checkpoint of step {self._step}; "
                "move that checkpoint away to resume from an earlier one"
            )
        held_out = len(self._objective.held_out)
        self._session.start_training(partial(self._evaluate, context), held_out)

    def _begin_step(self, context: Any) -> None:
        self._step, self._began = context.state.train_state.step + 1, time.perf_counter()
        # Megatron's own schedule would give the first step a learning rate of zero.
        self._lr = self._order.settings.learning_rate_at(self._step, self._order.steps)
        for group in context.optimizer.param_groups:
            group["lr"] = self._lr

    def _end_step(self, context: Any) -> None:
        if directory := self._session.end_step(self._metrics(context).line()):
            # Megatron saves once it has counted this step, and then calls `_saved`.
            override(context.state.cfg.checkpoint, save=str(directory), save_interval=1)

    def _saved(self, context: Any) -> None:
        """Megatron has written its files and passed a barrier. Hash them in the background."""
        directory = Path(context.state.cfg.checkpoint.save)
        override(context.state.cfg.checkpoint, save=None, save_interval=None)
        self._session.save(lambda: partial(hash_shards, directory, self._world.rank))

    def _end(self, context: Any) -> None:
        """Export here, while Megatron's process groups still exist."""

        def write(directory: Path) -> None:
            save_weights(self._bridge, context.model, directory / VENDOR_DIR, self._world.rank)

        if context.state.train_state.step == self._order.steps:
            self._session.export(write)
            self.finished = True

    def _metrics(self, context: Any) -> StepMetrics:
        step, order = self._step, self._order
        loss = self._broadcast(context.loss_dict)
        seconds = time.perf_counter() - self._began
        examples = len(order.batch(step))
        tokens = examples * context.state.cfg.model.seq_length
        evaluates = len(self._objective.held_out) and order.evaluates_after(step)
        return StepMetrics(
            step=step,
            loss=loss,
            lr=self._lr,
            grad_norm=math.nan if context.skipped_iter else float(context.grad_norm),
            epoch=order.epoch(step),
            examples=examples,
            tokens=tokens,
            target_tokens=tokens - examples,
            seconds=round(seconds, 4),
            tokens_per_second=round(tokens / seconds, 1),
            held_out_loss=self._evaluate(context) if evaluates else None,
        )

    def _evaluate(self, context: Any) -> float:
        return self._broadcast(held_out_losses(context, self._objective.held_out, self._world))

    def _broadcast(self, losses: dict[str, torch.Tensor]) -> float:
        """The last stage's loss, on every rank."""
        world = self._world
        own = float(losses["lm loss"]) if world.rank == world.size - 1 else 0.0
        return world.total(torch.tensor(own, dtype=torch.float64, device=world.device))
