"""Attention and RoPE for packed examples, each of which attends only to itself."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

ATTENTION = "shunter_packed"
Tensor = torch.Tensor


class SharedPrefix(NamedTuple):
    """Index maps between packed tokens, which hold a common prefix once, and whole examples."""

    sources: Tensor
    """For each token of the whole examples, its index in the packed tokens."""
    kept: Tensor
    """For each packed token, its index in the whole examples."""


def flash_applies(config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """True if FlashAttention's variable-length kernel supports this model and device."""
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
    shared_prefix: SharedPrefix | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map (1, heads, tokens, size) to (1, tokens, heads, size)."""
    if shared_prefix:
        query, key, value = (_whole(part, shared_prefix) for part in (query, key, value))
    if example_bounds:
        output = in_one_call(query, key, value, *example_bounds, scaling, sliding_window)
    else:
        assert example_lengths
        output = one_by_one(query, key, value, example_lengths, scaling, sliding_window, dropout)
    return output[0].index_select(0, shared_prefix.kept)[None] if shared_prefix else output, None


def _whole(part: Tensor, prefix: SharedPrefix) -> Tensor:
    """Repeat the shared prefix. Tokens are outermost in memory, so each is one contiguous copy."""
    return part[0].transpose(0, 1).index_select(0, prefix.sources).transpose(0, 1)[None]


def in_one_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None,
    sliding_window: int | None,
) -> Tensor:
    """Attend with FlashAttention. `bounds` are the cumulative example lengths, in int32."""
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
    """Attend with one SDPA call per example, which is cheaper than one call with a mask."""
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


def short_length(config: Any) -> int | None:
    """The longest sequence that gets LongRoPE's short factors. None for another RoPE."""
    rope = config.rope_parameters
    return rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None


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
