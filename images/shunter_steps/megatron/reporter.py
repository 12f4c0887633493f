"""Ties Megatron's loop to an attempt: its rates, metrics, checkpoints and final weights."""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.training.callbacks import CallbackManager

from shunter_steps.core.checksums import hash_shards
from shunter_steps.core.step import StepError
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Examples
from shunter_steps.megatron.config import override
from shunter_steps.megatron.held_out import held_out_losses
from shunter_steps.models.world import World, patience
from shunter_steps.trainer.figures import NOTES, check_finite, notes_before_training
from shunter_steps.trainer.publisher import Publisher
from shunter_steps.trainer.schedule import learning_rate
from shunter_steps.trainer.session import Attempt, Due, StepMetrics, Stopped


class Reporter:
    def __init__(
        self,
        attempt: Attempt,
        order: DataOrder,
        held_out: Examples,
        world: World,
        at_the_end: Callable[[list[Any]], None],
    ) -> None:
        """`at_the_end` gets the trained model, while Megatron's process groups still exist."""
        self._attempt, self._order, self._held_out = attempt, order, held_out
        self._world, self._at_the_end = world, at_the_end
        self._step, self._due = attempt.first_step - 1, Due.NOTHING
        self._began = self._rate = 0.0
        self._publisher = Publisher(attempt, world.size, patience())
        self.finished = False
        self.notes: dict[str, Any] = {}
        """For summary.json. They travel with the checkpoints."""

    def callbacks(self) -> Any:
        manager = CallbackManager()
        manager.register("on_train_start", self._start)
        manager.register("on_train_step_start", self._begin_step)
        manager.register("on_train_step_end", self._end_step)
        manager.register("on_checkpoint_save", self._saved)
        manager.register("on_train_end", self._end)
        return manager

    def _start(self, context: Any) -> None:
        # Megatron starts afresh from a folder in which it finds no checkpoint.
        if (loaded := context.state.train_state.step) != self._step:
            raise StepError(
                f"Megatron loaded step {loaded} from the checkpoint of step {self._step}; "
                "move that checkpoint away to go on from an earlier one"
            )
        if self._attempt.start:
            self.notes = json.loads((self._attempt.start.folder / NOTES).read_bytes())
        else:
            self.notes = notes_before_training(self._held_out_loss(context), len(self._held_out))
        if self.notes and self._step == self._order.steps:  # it may have had no evaluation
            self.notes["held_out_loss"] = self._held_out_loss(context)
        self._attempt.carry_on()

    def _begin_step(self, context: Any) -> None:
        self._step, self._began = context.state.train_state.step + 1, time.perf_counter()
        # Megatron's own schedule would spend the first step at a rate of zero.
        self._rate = learning_rate(self._order.settings, self._step, self._order.steps)
        for group in context.optimizer.param_groups:
            group["lr"] = self._rate

    def _end_step(self, context: Any) -> None:
        self._attempt.record(self._metrics(context))
        self._publisher.raise_if_failed()
        self._due = self._attempt.due()
        if self._due:
            self._publisher.wait()
            folder = self._attempt.stage(self._step)
            if self._world.rank == 0:
                (folder / NOTES).write_text(json.dumps(self.notes))
            # Megatron has yet to count this step. It saves once it has, and then calls `_saved`.
            override(context.state.cfg.checkpoint, save=str(folder), save_interval=1)

    def _saved(self, context: Any) -> None:
        """Megatron calls this after a barrier. Training goes on while the files are hashed."""
        folder = Path(context.state.cfg.checkpoint.save)
        override(context.state.cfg.checkpoint, save=None, save_interval=None)
        self._publisher.start(self._step, partial(hash_shards, folder, self._world.rank))
        if self._due is Due.STOP:
            self._publisher.wait()
            raise Stopped
        self._attempt.carry_on()

    def _end(self, context: Any) -> None:
        self._publisher.wait()
        if context.state.train_state.step == self._order.steps:
            self._at_the_end(context.model)
            self.finished = True

    def _metrics(self, context: Any) -> StepMetrics:
        step, order = self._step, self._order
        loss = self._shared(context.loss_dict)
        seconds = time.perf_counter() - self._began
        grad_norm = math.nan if context.skipped_iter else float(context.grad_norm)
        if not math.isfinite(loss + grad_norm):
            self._publisher.wait()  # or the failure would take the last checkpoint along
        check_finite(step, loss, grad_norm)
        examples = len(order.batch(step))
        tokens = examples * context.state.cfg.model.seq_length
        evaluated = order.evaluates_after(step)
        return StepMetrics(
            step=step,
            loss=loss,
            lr=self._rate,
            grad_norm=grad_norm,
            epoch=order.epoch(step),
            examples=examples,
            tokens=tokens,
            target_tokens=tokens - examples,
            seconds=round(seconds, 4),
            tokens_per_second=round(tokens / seconds, 1),
            held_out_loss=self._held_out_loss(context) if evaluated else None,
        )

    def _held_out_loss(self, context: Any) -> float | None:
        if not len(self._held_out):
            return None
        return self._shared(held_out_losses(context, self._held_out, self._world))

    def _shared(self, losses: dict[str, torch.Tensor]) -> float:
        """Only the last stage has a loss, and the first rank keeps the metrics."""
        world = self._world
        own = float(losses["lm loss"]) if world.rank == world.size - 1 else 0.0
        return world.total(torch.tensor(own, dtype=torch.float64, device=world.device))
