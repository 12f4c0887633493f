"""Attention over examples that lie end to end, in which each attends only to itself."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

ATTENTION = "shunter_packed"
Tensor = torch.Tensor


class SharedOpening(NamedTuple):
    """Between the packed tokens, which hold it once, and the whole examples end to end."""

    sources: Tensor
    """For each token of the whole examples, the packed one that stands for it."""
    kept: Tensor
    """For each packed token, its place in the whole examples."""


def flash_applies(config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether FlashAttention's kernel for variable lengths takes this model."""
    if device.type != "cuda" or dtype == torch.float32 or config.attention_dropout:
        return False
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # Some cards have no backward pass for heads above 192.
    fits = size % 8 == 0 and size <= 192 and torch.cuda.get_device_capability(device) >= (8, 0)
    return fits and torch.backends.cuda.is_flash_attention_available()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    example_lengths: list[int] | None = None,
    example_bounds: tuple[Tensor, int] | None = None,
    shared_opening: SharedOpening | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size), and gives (1, tokens, heads, size)."""
    if shared_opening:
        query, key, value = (_whole(part, shared_opening) for part in (query, key, value))
    if example_bounds:
        output = in_one_call(query, key, value, *example_bounds, scaling, sliding_window)
    else:
        assert example_lengths
        output = one_by_one(query, key, value, example_lengths, scaling, sliding_window, dropout)
    return output[0].index_select(0, shared_opening.kept)[None] if shared_opening else output, None


def _whole(part: Tensor, opening: SharedOpening) -> Tensor:
    """In memory the tokens come first, and so each is one run to copy."""
    return part[0].transpose(0, 1).index_select(0, opening.sources).transpose(0, 1)[None]


def in_one_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None,
    sliding_window: int | None,
) -> Tensor:
    """`bounds` are where each example starts and where the last ends, in int32."""
    output = varlen_attn(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        bounds,
        bounds,
        longest,
        longest,
        scale=scale,
        window_size=(sliding_window - 1 if sliding_window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, Tensor)
    return output[None]


def one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    scale: float | None,
    sliding_window: int | None,
    dropout: float = 0.0,
) -> Tensor:
    """One call per example costs the sum of their squares; a mask would cost the sum's square."""
    if query.is_cuda and (sliding_window or query.dtype == torch.float32):
        # Flash attention takes neither, and the only other kernel for grouped heads is quadratic.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    outputs = []
    parts = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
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
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


AttentionInterface.register(ATTENTION, _attention)
