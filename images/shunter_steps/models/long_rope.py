"""LongRoPE for packed examples. It has one set of factors for short texts and one for long ones.

transformers chooses once for a whole forward pass, so a short example beside a long one would be
trained with other factors than it is served with.
"""

from typing import Any

import torch

Tensor = torch.Tensor


def short_length(config: Any) -> int | None:
    """The longest text that gets the short factors. None for another kind of RoPE."""
    rope = config.rope_parameters
    return rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None


def choose_factors_by_example(model: Any) -> None:
    if not (limit := short_length(model.config)):
        return
    for_all = model.model.rotary_emb.forward

    def forward(hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        short = for_all(hidden, position_ids.clamp(max=limit - 1))
        if not (is_beyond := position_ids[0] >= limit).any():
            return tuple(short)
        examples = (position_ids[0].diff(prepend=position_ids[0, :1]) != 1).cumsum(0)
        is_long = torch.isin(examples, examples[is_beyond])[None, :, None]
        pairs = zip(for_all(hidden, position_ids), short, strict=True)
        return tuple(torch.where(is_long, *pair) for pair in pairs)

    model.model.rotary_emb.forward = forward
