"""Batches without padding: examples lie end to end, and each attends only to itself.

What they all open with, such as a system prompt, gives the same results in each. It is there once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shunter_steps.data.store import Example
from shunter_steps.models.attention import SharedOpening, flash_applies
from shunter_steps.models.tensor_parallel import cross_entropy_in_parts
from shunter_steps.models.world import World

_NO_TARGET = -100


@dataclass(frozen=True)
class Packed:
    tokens: torch.Tensor
    positions: torch.Tensor
    predictors: torch.Tensor
    """The places of the tokens before the targets. Logits are computed for those alone."""
    labels: torch.Tensor
    lengths: list[int]
    """Of the whole examples, as attention sees them. So are the bounds."""
    bounds: torch.Tensor
    opening: SharedOpening | None

    @classmethod
    def of(
        cls, examples: Sequence[Example], device: torch.device, short: int | None = None
    ) -> "Packed":
        """An example longer than `short` has another RoPE, and shares nothing with shorter ones."""

        def placed(values: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(values).to(device)

        # A rank with no example must still join the collectives of a forward and backward pass.
        packed = examples or [Example(np.zeros(2, np.uint32), np.array([False, True]))]
        lengths = [len(example.tokens) for example in packed]
        positions = np.concatenate([np.arange(length) for length in lengths])
        is_mixed = short and min(lengths) <= short < max(lengths)
        is_kept = positions >= (0 if is_mixed else shared_length(packed))
        is_kept[: lengths[0]] = True
        kept, sources = np.flatnonzero(is_kept), np.where(is_kept, is_kept.cumsum() - 1, positions)
        tokens = np.concatenate([example.tokens for example in packed]).astype(np.int64)[kept]
        targets = np.flatnonzero(np.concatenate([example.is_target for example in packed])[kept])
        return cls(
            tokens=placed(tokens)[None],
            positions=placed(positions[kept])[None],
            predictors=placed(targets - 1),
            labels=placed(tokens[targets] if examples else np.array([_NO_TARGET])),
            lengths=lengths,
            bounds=placed(np.cumsum([0, *lengths], dtype=np.int32)),
            opening=None if is_kept.all() else SharedOpening(placed(sources), placed(kept)),
        )

    def through(
        self, model: Any, hidden: torch.Tensor | None, dtype: torch.dtype, world: World
    ) -> torch.Tensor:
        """What the next stage takes or, from the last, the summed cross-entropy."""
        inputs: dict[str, Any] = {"position_ids": self.positions, "use_cache": False}
        inputs |= {"input_ids": self.tokens} if hidden is None else {"inputs_embeds": hidden}
        inputs["shared_opening"] = self.opening
        if flash_applies(model.config, dtype, world.device):
            inputs["example_bounds"] = (self.bounds, max(self.lengths))
        else:
            inputs["example_lengths"] = self.lengths
        if hasattr(model, "has_fused_loss"):
            loss: torch.Tensor = model(**inputs, answers=(self.predictors, self.labels))
            return loss
        kept = self.predictors if world.is_last_stage else 0
        output: torch.Tensor = model(**inputs, logits_to_keep=kept).logits
        if not world.is_last_stage:
            return output
        if world.tensor > 1:
            return cross_entropy_in_parts(output[0].float(), self.labels, world)
        return functional.cross_entropy(
            output[0].float(), self.labels, ignore_index=_NO_TARGET, reduction="sum"
        )


def shared_length(examples: Sequence[Example]) -> int:
    """Of the opening that all have. It ends before any token whose logits are wanted."""
    limit = max(0, min(int(example.is_target.argmax()) for example in examples) - 1)
    openings = np.stack([example.tokens[:limit] for example in examples])
    return int((openings == openings[0]).all(axis=0).cumprod().sum())
