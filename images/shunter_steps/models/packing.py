"""Micro-batches without padding, and the model's forward pass over them.

A prefix that all examples share, such as a system prompt, is computed once. So is the prompt of
several completions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shunter_steps.data.store import Example
from shunter_steps.models.attention import SharedPrefix, flash_applies
from shunter_steps.models.kernels import OnLogits
from shunter_steps.models.parallel import vocab_parallel_cross_entropy
from shunter_steps.models.world import World
from shunter_steps.telemetry.means import Means

_NO_TARGET = -100


@dataclass(frozen=True)
class PackedBatch:
    """The examples of one micro-batch, concatenated into one sequence."""

    tokens: torch.Tensor
    positions: torch.Tensor
    predictors: torch.Tensor
    """The indexes of the tokens before the targets. Only these get logits."""
    labels: torch.Tensor
    lengths: list[int]
    """The lengths of the whole examples, with their prefix, which `bounds` also counts."""
    target_counts: list[int]
    bounds: torch.Tensor
    prefix: SharedPrefix | None
    uniform_length: int | None

    @classmethod
    def of(
        cls,
        examples: Sequence[Example],
        device: torch.device,
        short: int | None = None,
        uniform: int | None = None,
    ) -> "PackedBatch":
        """Pack examples. Those longer than `short` have another RoPE, so share no prefix.

        Nor do they if all have the length `uniform`: they then attend as an ordinary batch.
        """

        def placed(values: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(values).to(device)

        # A rank with no example must still join the collectives of a forward and backward pass.
        packed = examples or [Example(np.zeros(2, np.uint32), np.array([False, True]))]
        lengths = [len(example.tokens) for example in packed]
        positions = np.concatenate([np.arange(length) for length in lengths])
        is_mixed = short and min(lengths) <= short < max(lengths)
        uniform = uniform if set(lengths) == {uniform} else None
        shared = [0] * len(packed) if is_mixed or uniform else _shared_lengths(packed)
        is_kept = positions >= np.repeat(shared, lengths)
        kept, sources, starts = (
            np.flatnonzero(is_kept),
            is_kept.cumsum() - 1,
            np.cumsum([0, *lengths]),
        )
        for earlier, start, length in zip(starts, starts[1:], shared[1:], strict=False):
            sources[start : start + length] = sources[earlier : earlier + length]
        tokens = np.concatenate([example.tokens for example in packed]).astype(np.int64)
        targets = np.flatnonzero(np.concatenate([example.is_target for example in packed]))
        return cls(
            tokens=placed(tokens[kept])[None],
            positions=placed(positions[kept])[None],
            predictors=placed(sources[targets - 1]),
            labels=placed(tokens[targets] if examples else np.array([_NO_TARGET])),
            lengths=lengths,
            target_counts=[int(example.is_target.sum()) for example in packed],
            bounds=placed(starts.astype(np.int32)),
            prefix=None if is_kept.all() else SharedPrefix(placed(sources), placed(kept)),
            uniform_length=uniform,
        )


@dataclass(frozen=True)
class Policy:
    """The model, bound to one micro-batch. Each method runs one forward pass."""

    model: Any
    batch: PackedBatch
    dtype: torch.dtype
    world: World
    hidden: torch.Tensor | None = None
    """The output of the previous pipeline stage."""
    on_logits: OnLogits | None = None
    means: Means = field(default_factory=Means)
    """Where a loss records its metrics."""

    def token_logprobs(self, temperature: float = 1) -> Sequence[torch.Tensor]:
        """The log-probabilities of each example's target tokens, in fp32."""
        if hasattr(self.model, "has_fused_loss"):
            answers = (self.batch.predictors, self.batch.labels)
            found = self._forward(
                answers=answers, temperature=temperature, on_logits=self.on_logits
            )
            return torch.split(found, self.batch.target_counts)
        logits = self._forward(logits_to_keep=self.batch.predictors).logits[0].float()
        logits = logits if temperature == 1 else logits / temperature
        if self.on_logits:
            self.on_logits(logits)
        if self.world.tensor > 1:
            losses = vocab_parallel_cross_entropy(logits, self.batch.labels, self.world)
        else:
            losses = functional.cross_entropy(logits, self.batch.labels, reduction="none")
        return torch.split(-losses, self.batch.target_counts)

    def cross_entropy(self) -> torch.Tensor:
        """The summed loss of all target tokens. Where it can, it never holds all the logits."""
        if not hasattr(self.model, "has_fused_loss"):
            return -torch.cat(list(self.token_logprobs())).sum()
        answers = (self.batch.predictors, self.batch.labels)
        loss: torch.Tensor = self._forward(answers=answers, on_logits=self.on_logits)
        return loss

    def hidden_states(self) -> torch.Tensor:
        """The input of the next pipeline stage."""
        output: torch.Tensor = self._forward().logits  # this stage's output layer is the identity
        return output

    def _forward(self, **inputs: Any) -> Any:
        batch, hidden = self.batch, self.hidden
        inputs |= {"input_ids": batch.tokens} if hidden is None else {"inputs_embeds": hidden}
        if flash_applies(self.model.config, self.dtype, self.world.device):
            inputs["longest_example"] = max(batch.lengths)
        return self.model(
            **inputs,
            position_ids=batch.positions,
            example_lengths=batch.lengths,
            example_bounds=batch.bounds,
            uniform_length=batch.uniform_length,
            shared_prefix=batch.prefix,
            use_cache=False,
        )


def shared_length(examples: Sequence[Example]) -> int:
    """The length of the common prefix. It ends before the first token that needs logits."""
    limit = max(0, min(int(example.is_target.argmax()) for example in examples) - 1)
    prefixes = np.stack([example.tokens[:limit] for example in examples])
    return int((prefixes == prefixes[0]).all(axis=0).cumprod().sum())


def _shared_lengths(examples: Sequence[Example]) -> list[int]:
    """How many first tokens each example takes from the one before it."""
    of_all, lengths = shared_length(examples), [0]
    for earlier, example in pairwise(examples):
        # Each keeps a token of its own, by whose position LongRoPE knows its length.
        limit = 0 if example.starts_row else min(len(earlier.tokens), len(example.tokens)) - 1
        same = earlier.tokens[:limit] == example.tokens[:limit]
        lengths.append(max(of_all, int(same.cumprod().sum())))
    return lengths
