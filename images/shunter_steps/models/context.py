"""Context parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank has a run of a micro-batch's tokens. For attention it trades them for all tokens of some
heads, so packed examples and every kernel work as they do in one process.
"""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn import functional

from shunter_steps.models.collectives import all_to_all, summed

Tensor = torch.Tensor


@dataclass(frozen=True)
class SplitSequence:
    """How a micro-batch is divided. The last ranks' runs are padded to the first one's length."""

    group: dist.ProcessGroup
    """Not the World, which FSDP would copy for each layer, and so make the group again."""
    tokens: int
    targets: int
    own_targets: Tensor
    """The indexes, among all targets, of those that this rank predicts."""

    def by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """From (1, heads, own tokens, size) to (1, own heads, tokens, size)."""
        ranks = self.group.size()
        if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        parts = [part[0].unflatten(0, (ranks, -1)).transpose(1, 2) for part in (query, key, value)]
        whole = all_to_all(torch.cat(parts, 2), self.group).flatten(0, 1)
        own = whole[: self.tokens].transpose(0, 1)[None]
        return list(own.split([part.shape[2] for part in parts], 1))

    def by_tokens(self, output: Tensor) -> Tensor:
        """From (1, tokens, own heads, size) to (1, own tokens, heads, size)."""
        padded = functional.pad(output[0], (0, 0, 0, 0, 0, -self.tokens % self.group.size()))
        found = all_to_all(padded, self.group).unflatten(0, (self.group.size(), -1))
        return torch.flatten(found.transpose(0, 1), 1, 2)[None]

    def total(self, own: Tensor) -> Tensor:
        return summed(own, self.group)

    def of_all_targets(self, own: Tensor) -> Tensor:
        """Every target's value, from this rank's. A rank with no target has one to ignore."""
        values = own[: len(self.own_targets)]
        return self.total(own.new_zeros(self.targets).index_copy(0, self.own_targets, values))
