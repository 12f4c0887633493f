"""LongRoPE's choice of factors, for packed examples."""

from typing import Any

import torch

Tensor = torch.Tensor


def short_length(config: Any) -> int | None:
    """The longest sequence that gets LongRoPE's short factors. None for another RoPE."""
    rope = config.rope_parameters
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def choose_factors_by_example(model: Any) -> None:
    """Choose LongRoPE's factors by each example's own length, as serving does.

    transformers chooses once per forward pass, which is wrong for a short example in a long pack.
    """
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
