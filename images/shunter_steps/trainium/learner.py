"""One optimizer step. Every micro-batch has the same shape, since a new one means compiling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_xla
from optimum.neuron.models.training.loss_utils import ForCausalLMLoss

from shunter.training.memory import Workload
from shunter.training.settings import Settings
from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.checkpoint.saved_state import WEIGHT, SavedState
from shunter_steps.data.sampler import micro_batches
from shunter_steps.data.store import Example, Examples
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.figures import count_targets
from shunter_steps.trainium.cores import Cores
from shunter_steps.trainium.model import Source, empty_model, fill_model, first_weights
from shunter_steps.trainium.optimizer import MOMENTS, ShardedAdamW

_NO_TARGET = -100


@dataclass(frozen=True)
class Learner:
    model: Any
    optimizer: ShardedAdamW
    settings: Settings
    length: int
    cores: Cores

    @classmethod
    def load(
        cls, folder: Path, start: Checkpoint | None, workload: Workload, cores: Cores
    ) -> "Learner":
        """`folder` is the model's."""
        settings, length = workload.settings, workload.length
        model = empty_model(folder, settings, length)
        if start:
            saved = SavedState(start)
            sources: dict[str, Source] = {k: partial(saved.read, k) for k in (WEIGHT, *MOMENTS)}
        else:
            sources = {WEIGHT: first_weights(model, folder, settings)}
        fill_model(model, sources[WEIGHT], cores)
        optimizer = ShardedAdamW(model, settings, cores)
        optimizer.load(sources, start.step if start else 0)
        return cls(model, optimizer, settings, length, cores)

    @property
    def rows(self) -> int:
        """Of a micro-batch: at most `batch_size`, and so that a step has little padding."""
        share = self.settings.global_batch_size // self.cores.replicas
        return math.ceil(share / math.ceil(share / self.settings.batch_size))

    def step(self, batch: Sequence[Example], rate: float) -> tuple[float, float]:
        """Returns the mean loss over all of the batch's targets, and the norm of its gradient."""
        cores, targets = self.cores, count_targets(batch)
        # The optimizer averages over the replicas, and we want their sum.
        weight = cores.number(cores.replicas / targets)
        losses = []
        for share in micro_batches([1] * len(batch), cores.replica, cores.replicas, self.rows):
            loss = self._summed_loss([batch[position] for position in share])
            (loss * weight).backward()
            losses.append(loss.detach())
            torch_xla.sync()  # or one graph would hold all of the micro-batches
        norm = self.optimizer.step(rate)
        torch_xla.sync()
        return self._total(losses) / targets, norm.cpu().item()

    def held_out_loss(self, examples: Examples) -> float | None:
        if not len(examples):
            return None
        cores, losses, targets = self.cores, [], 0
        self.model.eval()
        for start in range(0, len(examples), size := self.rows * cores.replicas):
            batch = [examples[index] for index in range(start, min(start + size, len(examples)))]
            targets += count_targets(batch)
            with torch.no_grad():
                losses.append(self._summed_loss(batch[cores.replica :: cores.replicas]))
            torch_xla.sync()
            heartbeat.beat()
        self.model.train()
        return self._total(losses) / targets

    def _summed_loss(self, examples: Sequence[Example]) -> torch.Tensor:
        tokens = np.zeros((self.rows, self.length), np.int64)
        labels = np.full_like(tokens, _NO_TARGET)
        for row, example in enumerate(examples):
            tokens[row] = example.tokens
            labels[row, example.is_target] = example.tokens[example.is_target]
        inputs, answers = (torch.from_numpy(a).to(self.cores.device) for a in (tokens, labels))
        logits = self.model(input_ids=inputs).logits
        loss: torch.Tensor = ForCausalLMLoss(
            logits, answers, vocab_size=logits.shape[-1], reduction="sum", ignore_index=_NO_TARGET
        )
        return loss

    def _total(self, losses: list[torch.Tensor]) -> float:
        return self.cores.sum_over_replicas(sum(loss.cpu().item() for loss in losses))
