"""Batches without padding: examples lie end to end, and each attends only to itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface

from shunter_steps.token_store import Example

ATTENTION = "shunter_packed"
_NO_TARGET = -100


def summed_loss(model: Any, examples: Sequence[Example], device: torch.device) -> torch.Tensor:
    """Cross-entropy, summed over the target tokens. Logits are computed for those alone."""
    # A rank with no example must still join the collectives of a forward and backward pass.
    packed = examples or [Example(np.zeros(2, np.uint32), np.array([False, True]))]
    lengths = [len(example.tokens) for example in packed]
    tokens = np.concatenate([example.tokens for example in packed]).astype(np.int64)
    targets = np.flatnonzero(np.concatenate([example.is_target for example in packed]))
    positions = np.concatenate([np.arange(length) for length in lengths])
    labels = tokens[targets] if examples else np.array([_NO_TARGET])
    logits = model(
        input_ids=torch.from_numpy(tokens)[None].to(device),
        position_ids=torch.from_numpy(positions)[None].to(device),
        logits_to_keep=torch.from_numpy(targets - 1).to(device),
        example_lengths=lengths,
        use_cache=False,
    ).logits
    return functional.cross_entropy(
        logits[0].float(),
        torch.from_numpy(labels).to(device),
        ignore_index=_NO_TARGET,
        reduction="sum",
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
