"""Micro-batches without padding, and the model's forward pass over them.

A prefix that all examples share, such as a system prompt, is computed once. So is the prompt of
several completions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shunter_steps.data.store import Example
from shunter_steps.models.attention import SharedPrefix, flash_applies
from shunter_steps.models.context import SplitSequence
from shunter_steps.models.fused_loss import OnLogits
from shunter_steps.models.parallel import vocab_parallel_cross_entropy
from shunter_steps.models.routing import Routing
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
    predictors_on_host: NDArray[np.int64]
    labels: torch.Tensor
    lengths: list[int]
    """The lengths of the whole examples, with their prefix, which `bounds` also counts."""
    target_counts: list[int]
    bounds: torch.Tensor
    prefix: SharedPrefix | None
    uniform_length: int | None
    split: SplitSequence | None = None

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
            predictors_on_host=sources[targets - 1],
            labels=placed(tokens[targets] if examples else np.array([_NO_TARGET])),
            lengths=lengths,
            target_counts=[int(example.is_target.sum()) for example in packed],
            bounds=placed(starts.astype(np.int32)),
            prefix=None if is_kept.all() else SharedPrefix(placed(sources), placed(kept)),
            uniform_length=uniform,
        )

    def own_part(self, world: World) -> "PackedBatch":
        """This rank's tokens and targets under context parallelism."""
        count = self.tokens.shape[1]
        share = -(-count // world.context)
        first = share * world.context_rank
        tokens, positions = (
            functional.pad(each, (0, -count % world.context))[:, first : first + share]
            for each in (self.tokens, self.positions)
        )
        found = np.flatnonzero(self.predictors_on_host // share == world.context_rank)
        own = torch.from_numpy(found).to(self.tokens.device)
        filler = (0, int(not len(own)))  # every rank's backward pass must run
        return replace(
            self,
            tokens=tokens,
            positions=positions,
            predictors=functional.pad(self.predictors[own] - first, filler),
            labels=functional.pad(self.labels[own], filler, value=_NO_TARGET),
            split=SplitSequence(world.context_group, count, len(self.labels), own),
        )

    @property
    def multiplicity(self) -> torch.Tensor:
        """For each token, the number of examples that share it."""
        ones = torch.ones(sum(self.lengths), device=self.tokens.device)
        if not self.prefix:
            return ones
        return ones.new_zeros(self.tokens.shape[1]).index_add_(0, self.prefix.sources, ones)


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
    routing: Routing | None = None

    def token_logprobs(self, temperature: float = 1) -> Sequence[torch.Tensor]:
        """The log-probabilities of each example's target tokens, in fp32."""
        found, split = self._own_logprobs(temperature), self.batch.split
        return torch.split(
            split.of_all_targets(found) if split else found, self.batch.target_counts
        )

    def cross_entropy(self) -> torch.Tensor:
        """The summed loss of all target tokens. Where it can, it never holds all the logits."""
        if hasattr(self.model, "has_fused_loss"):
            answers = (self.batch.predictors, self.batch.labels)
            loss: torch.Tensor = self._forward(answers=answers, on_logits=self.on_logits)
        else:
            loss = -self._own_logprobs(1).sum()
        return self.batch.split.total(loss) if self.batch.split else loss

    def hidden_states(self) -> torch.Tensor:
        """The input of the next pipeline stage."""
        output: torch.Tensor = self._forward().logits  # this stage's output layer is the identity
        return output

    def _own_logprobs(self, temperature: float) -> torch.Tensor:
        if hasattr(self.model, "has_fused_loss"):
            answers = (self.batch.predictors, self.batch.labels)
            found: torch.Tensor = self._forward(
                answers=answers, temperature=temperature, on_logits=self.on_logits
            )
            return found
        logits = self._forward(logits_to_keep=self.batch.predictors).logits[0].float()
        logits = logits if temperature == 1 else logits / temperature
        if self.on_logits:
            self.on_logits(logits)
        if self.world.tensor > 1:
            return -vocab_parallel_cross_entropy(logits, self.batch.labels, self.world)
        return -functional.cross_entropy(logits, self.batch.labels, reduction="none")

    def _forward(self, **inputs: Any) -> Any:
        batch, hidden = self.batch, self.hidden
        inputs |= {"input_ids": batch.tokens} if hidden is None else {"inputs_embeds": hidden}
        if flash_applies(self.model.config, self.dtype, self.world.device):
            inputs["longest_example"] = max(batch.lengths)
        inputs |= {"split_sequence": batch.split} if batch.split else {}
        inputs |= {"routing": self.routing} if self.routing else {}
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
