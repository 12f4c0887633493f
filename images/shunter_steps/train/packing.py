"""Batches without padding: examples lie end to end, and each attends only to itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface

from shunter_steps.token_store import Example
from shunter_steps.train.tensor_parallel import cross_entropy_in_parts
from shunter_steps.train.world import World

ATTENTION = "shunter_packed"
_NO_TARGET = -100


@dataclass(frozen=True)
class Packed:
    tokens: torch.Tensor
    positions: torch.Tensor
    predictors: torch.Tensor
    """The places of the tokens before the targets. Logits are computed for those alone."""
    labels: torch.Tensor
    lengths: list[int]

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> "Packed":
        # A rank with no example must still join the collectives of a forward and backward pass.
        packed = examples or [Example(np.zeros(2, np.uint32), np.array([False, True]))]
        lengths = [len(example.tokens) for example in packed]
        tokens = np.concatenate([example.tokens for example in packed]).astype(np.int64)
        targets = np.flatnonzero(np.concatenate([example.is_target for example in packed]))
        positions = np.concatenate([np.arange(length) for length in lengths])
        return cls(
            tokens=torch.from_numpy(tokens)[None].to(device),
            positions=torch.from_numpy(positions)[None].to(device),
            predictors=torch.from_numpy(targets - 1).to(device),
            labels=torch.from_numpy(tokens[targets] if examples else np.array([_NO_TARGET])).to(
                device
            ),
            lengths=lengths,
        )

    def through(self, model: Any, hidden: torch.Tensor | None, world: World) -> torch.Tensor:
        """What the next stage takes or, from the last, the summed cross-entropy."""
        output: torch.Tensor = model(
            **({"input_ids": self.tokens} if hidden is None else {"inputs_embeds": hidden}),
            position_ids=self.positions,
            logits_to_keep=self.predictors if world.is_last_stage else 0,
            example_lengths=self.lengths,
            use_cache=False,
        ).logits
        if not world.is_last_stage:
            return output
        if world.tensor > 1:
            return cross_entropy_in_parts(output[0].float(), self.labels, world)
        return functional.cross_entropy(
            output[0].float(), self.labels, ignore_index=_NO_TARGET, reduction="sum"
        )


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    example_lengths: list[int],
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """One call per example costs the sum of their squares; a mask would cost the sum's square."""
    if query.is_cuda and (sliding_window or query.dtype == torch.float32):
        # Flash attention takes neither, and the only other kernel for grouped heads is quadratic.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    outputs = []
    parts = (tensor.split(example_lengths, dim=2) for tensor in (query, key, value))
    for own_query, own_key, own_value in zip(*parts, strict=True):
        length, window = own_query.shape[2], None
        if sliding_window and length > sliding_window:
            window = torch.ones(length, length, dtype=torch.bool, device=query.device)
            window = window.tril().triu(1 - sliding_window)
        output = functional.scaled_dot_product_attention(
            own_query,
            own_key,
            own_value,
            attn_mask=window,
            dropout_p=dropout,
            is_causal=window is None,
            scale=scaling,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(ATTENTION, _attention)
