"""Attention for packed examples, each of which attends only to itself."""

import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from shunter_steps.core.step import log
from shunter_steps.models.context import SplitSequence
from shunter_steps.models.kv_cache import KVCache

ATTENTION = "shunter_packed"
Tensor = torch.Tensor
# PyTorch 2.11 takes grouped heads without being told, and later releases must be told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
# By a card's major compute capability: PyTorch's name for the kernel, and the package that has it.
_NEWER_FLASH = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn")}


class SharedPrefix(NamedTuple):
    """Index maps between packed tokens, which hold each shared prefix once, and whole examples."""

    sources: Tensor
    """For each token of the whole examples, its index in the packed tokens."""
    kept: Tensor
    """For each packed token, its index in the whole examples."""


def flash_applies(config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """True if FlashAttention's variable-length kernel supports this model and device."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fits = size % 8 == 0 and size <= 192  # some cards have no backward pass for larger heads
    if not fits or config.attention_dropout or not _has_flash(dtype, device):
        return False
    return torch.backends.cuda.is_flash_attention_available()


def _has_flash(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda" or dtype == torch.float32:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def use_newest_flash(device: torch.device) -> None:
    """Switch to FlashAttention 3 or 4 if the user installed it, and it works with this PyTorch."""
    name, package = _NEWER_FLASH.get(torch.cuda.get_device_capability(device)[0], ("", ""))
    if not name or not importlib.util.find_spec(package):
        return

    def gradients() -> tuple[Tensor, ...]:
        output = in_one_call(query, key, value, bounds, 40, None, None)
        return torch.autograd.grad(output.square().sum(), (query, key, value))

    query, key, value = (
        torch.randn(1, heads, 64, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (4, 2, 2)
    )
    bounds = torch.tensor([0, 24, 64], dtype=torch.int32, device=device)
    expected = gradients()
    try:
        torch.nn.attention.activate_flash_attention_impl(name)
        torch.testing.assert_close(gradients(), expected, atol=0.25, rtol=0.05)
    except Exception as error:
        log.info("Using FlashAttention 2, as %s does not work here: %s", name, error)
        if torch.nn.attention.current_flash_attention_impl():
            torch.nn.attention.restore_flash_attention_impl()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    example_lengths: list[int] | None = None,
    example_bounds: Tensor | None = None,
    longest_example: int = 0,
    uniform_length: int | None = None,
    shared_prefix: SharedPrefix | None = None,
    split_sequence: SplitSequence | None = None,
    kv_cache: KVCache | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map (1, heads, tokens, size) to (1, tokens, heads, size).

    `longest_example` is given if FlashAttention applies. A compiled layer gets no list of lengths.
    `s_aux` is transformers' name for the heads' sinks: logits that attend to nothing.
    """
    if kv_cache and not kv_cache.prompts:
        options = {"scale": scaling, "window": sliding_window}
        return kv_cache.attend(module, query, key, value, sinks=s_aux, **options), None  # type: ignore[arg-type]
    if kv_cache:
        kv_cache.keep_prompts(module, key, value)
        example_lengths = kv_cache.prompts
    if split_sequence:
        query, key, value = split_sequence.by_heads(query, key, value)
    if shared_prefix:
        query, key, value = (_whole(part, shared_prefix) for part in (query, key, value))
    if uniform_length and uniform_length <= (sliding_window or uniform_length):
        output = as_a_batch(query, key, value, uniform_length, scaling, dropout, s_aux)
    elif longest_example and s_aux is None:
        assert example_bounds is not None
        output = in_one_call(
            query, key, value, example_bounds, longest_example, scaling, sliding_window
        )
    elif example_lengths:
        output = one_by_one(
            query, key, value, example_lengths, scaling, sliding_window, dropout, s_aux
        )
    else:
        seed = torch.randint(2**31, ()) if dropout else None
        output = _one_by_one_op(
            query, key, value, example_bounds, seed, scaling, sliding_window, dropout
        )
    if shared_prefix:
        output = output[0].index_select(0, shared_prefix.kept)[None]
    return split_sequence.by_tokens(output) if split_sequence else output, None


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
        **_GROUPED,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output[None]


def as_a_batch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    length: int,
    scale: float | None,
    dropout: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend to examples of equal length in one SDPA call, which takes cuDNN on a recent card."""
    parts = (part[0].unflatten(1, (-1, length)).transpose(0, 1) for part in (query, key, value))
    return _causal(*parts, scale=scale, dropout=dropout, sinks=sinks).flatten(0, 1)[None]


def one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    scale: float | None,
    sliding_window: int | None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend with one SDPA call per example, which is cheaper than one call with a mask."""
    examples = zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True)
    outputs = [
        _causal(*own, scale=scale, dropout=dropout, window=sliding_window, sinks=sinks)
        for own in examples
    ]
    return torch.cat(outputs, dim=1)


def _causal(
    *parts: Tensor,
    scale: float | None,
    dropout: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """SDPA from (batch, heads, tokens, size) to (batch, tokens, heads, size)."""
    (query, key, value), mask = parts, None
    batch, _, length, size = query.shape
    scale = scale or size**-0.5
    if window and length > window:
        query, key, value, mask = _in_blocks(query, key, value, window)
    if sinks is not None:
        query, key, value = _with_sinks(query, key, value, sinks / scale)
        mask = mask if mask is None else functional.pad(mask, (1, 0, 1, 0), value=True)
    output = _sdpa(query, key, value, mask, scale, dropout)
    if sinks is not None:
        output = output[:, 1:, :, :size]
    return output if mask is None else output.reshape(batch, -1, *output.shape[2:])[:, :length]


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, window: int) -> tuple[Tensor, ...]:
    """One sequence as a batch of blocks, each with its own keys and the last block's, and a mask.

    Time and memory then grow with the length, and not with its square.
    """

    def blocks(part: Tensor, before: int) -> Tensor:
        padded = functional.pad(part[0], (0, 0, before, -part.shape[2] % window))
        return torch.unflatten(padded, 1, (-1, window)).transpose(0, 1)

    query = blocks(query, 0)
    key, value = (
        torch.cat([b[:-1], b[1:]], 2) for b in (blocks(key, window), blocks(value, window))
    )
    mask = query.new_ones(len(query), 1, window, 2 * window, dtype=torch.bool).tril(window).triu(1)
    mask[0, :, :, :window] = False
    return query, key, value, mask


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, ...]:
    """Put a token in front that has no value, and whose key meets each query at its head's sink."""
    size = query.shape[3]
    query, key, value = (functional.pad(part, (0, 8, 1, 0)) for part in (query, key, value))
    query[..., size], key[:, :, 0, size] = sinks[:, None], 1
    return query, key, value


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    dtype = query.dtype
    if query.is_cuda and (mask is not None or not _has_flash(query.dtype, query.device)):
        # Without FlashAttention, the only kernel for grouped heads needs quadratic memory.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        if not _has_flash(query.dtype, query.device):  # so does the only one for bf16 on a T4
            query, key, value = query.float(), key.float(), value.float()
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.transpose(1, 2).to(dtype)


# The compiler would unroll `one_by_one` anew for each number of examples, so to the compiler it is
# one custom operator. Its backward pass repeats the forward pass, with the same dropout.
@torch.library.custom_op("shunter::attention", mutates_args=())
def _one_by_one_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    scale: float | None,
    sliding_window: int | None,
    dropout: float,
) -> Tensor:
    with _seeded(seed, query.device):
        lengths = bounds.diff().tolist()
        return one_by_one(query, key, value, lengths, scale, sliding_window, dropout).contiguous()


@torch.library.custom_op("shunter::attention_backward", mutates_args=())
def _one_by_one_backward_op(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    scale: float | None,
    sliding_window: int | None,
    dropout: float,
) -> list[Tensor]:
    options = (bounds.diff().tolist(), scale, sliding_window, dropout)
    with _seeded(seed, query.device):
        _, backward, *_ = torch.func.vjp(
            lambda q, k, v: one_by_one(q, k, v, *options), query, key, value
        )
    return [each.contiguous() for each in backward(gradient)]


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else [], seed is not None):
        if seed is not None:
            torch.manual_seed(int(seed))
        yield


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_one_by_one_backward_op(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


_one_by_one_op.register_autograd(_backward, setup_context=_save_inputs)
_one_by_one_op.register_fake(lambda query, *_: query.new_empty(query.transpose(1, 2).shape))
_one_by_one_backward_op.register_fake(
    lambda _, *inputs: [part.new_empty(part.shape) for part in inputs[:3]]
)
AttentionInterface.register(ATTENTION, _attention)
