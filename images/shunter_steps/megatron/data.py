"""Serves Shunter's sequences, in its order, to Megatron's samplers and `forward_step`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.bridge.data.base import DatasetProvider

from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Examples


@dataclass(frozen=True)
class Samples:
    """A dataset of equal-sized batches. A short one is padded with samples without targets."""

    examples: Examples
    batch: Callable[[int], Sequence[int]]
    """The examples of a batch, which count from 1."""
    batches: int
    batch_size: int

    @classmethod
    def for_training(cls, examples: Examples, order: DataOrder) -> "Samples":
        # One batch to spare: the sampler refuses a run that resumes after its last step.
        batch = functools.lru_cache(maxsize=1)(order.batch)
        return cls(examples, batch, order.steps + 1, order.settings.global_batch_size)

    @classmethod
    def in_one_batch(cls, examples: Examples, multiple: int) -> "Samples":
        size = math.ceil(len(examples) / multiple) * multiple
        return cls(examples, lambda _: range(len(examples)), 1, size)

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        number, place = divmod(index, self.batch_size)
        batch = self.batch(number + 1)
        example = self.examples[batch[place % len(batch)]]
        tokens = torch.from_numpy(example.tokens.astype(np.int64))
        # The first token is never a target, so the last place, whose label wraps round, is masked.
        counted = np.roll(example.is_target, -1) & (place < len(batch))
        return {
            "tokens": tokens,
            "labels": tokens.roll(-1),
            "loss_mask": torch.from_numpy(counted).float(),
            "position_ids": torch.arange(len(tokens)),
        }


@dataclass(kw_only=True)
class TrainingData(DatasetProvider):  # type: ignore[misc]
    """The dataset provider that replaces the recipe's mock data."""

    seq_length: int
    # The underscore keeps it out of the run_config.yaml of each checkpoint.
    _samples: Samples
    dataloader_type: str = "single"
    # Workers would die of the SIGTERM after which their rank must still save.
    num_workers: int = 0

    def build_datasets(self, context: Any) -> tuple[Samples, None, None]:
        return self._samples, None, None
