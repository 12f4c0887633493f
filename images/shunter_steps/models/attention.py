"""Attention and RoPE for packed examples, each of which attends only to itself."""

import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from shunter_steps.core.step import log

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


class KVCache:
    """The keys and values of the sequences under generation. The first pass has the prompts.

    Each prompt is in that pass once, and then goes on as its number of `copies`.
    """

    def __init__(
        self, lengths: list[int], copies: list[int], new_tokens: int, device: torch.device
    ) -> None:
        self._prompts, self._copies, self._device = lengths, copies, device
        self._lengths = np.repeat(lengths, copies)
        self._capacity = max(lengths) + new_tokens
        self._layers: dict[torch.nn.Module, Tensor] = {}
        self._masks: dict[int | None, Tensor] = {}
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self.last_tokens = torch.tensor(lengths, device=device).cumsum(0) - 1
        """The index of each sequence's last token in the pass."""

    def advance(self, rows: list[int]) -> None:
        """Prepare for a pass with one more token of each of these sequences, in this order."""
        if moved := [(to, row) for to, row in enumerate(rows) if to != row]:
            targets, sources = torch.tensor(moved, device=self._device).T
            for held in self._layers.values():
                held[:, targets] = held[:, sources]
        self.positions = torch.from_numpy(self._lengths[rows]).to(self._device)
        self._prompts, self._lengths, self._masks = [], self._lengths[rows] + 1, {}
        self.last_tokens = torch.arange(len(rows), device=self._device)

    def attend(
        self, layer: torch.nn.Module, *parts: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        query, key, value = parts
        count, (_, heads, _, size), new = len(self._lengths), key.shape, torch.cat([key, value])
        if self._prompts:
            held = self._layers[layer] = key.new_zeros(2, count, heads, self._capacity, size)
            for rows, own in zip(
                held.split(self._copies, 1), new.split(self._prompts, 2), strict=True
            ):
                rows[..., : own.shape[2], :] = own[:, None]
            return one_by_one(query, key, value, self._prompts, scale, window)
        held = self._layers[layer][:, :count, :, : self._lengths.max()]
        held[:, self.last_tokens, :, self.positions] = new.permute(2, 0, 1, 3)
        # The query heads that share a key head attend as if they were several tokens.
        grouped = query[0].transpose(0, 1).unflatten(1, (heads, -1))
        output = functional.scaled_dot_product_attention(
            grouped, held[0], held[1], attn_mask=self._mask(window), scale=scale
        )
        return output.flatten(1, 2)[None]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            ages = self.positions[:, None] - torch.arange(self._lengths.max(), device=self._device)
            self._masks[window] = ((ages >= 0) & (ages < (window or self._capacity)))[:, None, None]
        return self._masks[window]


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
    kv_cache: KVCache | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map (1, heads, tokens, size) to (1, tokens, heads, size).

    `longest_example` is given if FlashAttention applies. A compiled layer gets no list of lengths.
    """
    if kv_cache:
        return kv_cache.attend(
            module, query, key, value, scale=scaling, window=sliding_window
        ), None
    if shared_prefix:
        query, key, value = (_whole(part, shared_prefix) for part in (query, key, value))
    if uniform_length and uniform_length <= (sliding_window or uniform_length):
        output = as_a_batch(query, key, value, uniform_length, scaling, dropout)
    elif longest_example:
        assert example_bounds is not None
        output = in_one_call(
            query, key, value, example_bounds, longest_example, scaling, sliding_window
        )
    elif example_lengths:
        output = one_by_one(query, key, value, example_lengths, scaling, sliding_window, dropout)
    else:
        seed = torch.randint(2**31, ()) if dropout else None
        options = (scaling, sliding_window, dropout)
        output = _one_by_one_op(query, key, value, example_bounds, seed, *options)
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
        **_GROUPED,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output[None]


def as_a_batch(
    query: Tensor, key: Tensor, value: Tensor, length: int, scale: float | None, dropout: float
) -> Tensor:
    """Attend to examples of equal length in one SDPA call, which takes cuDNN on a recent card."""
    parts = (part[0].unflatten(1, (-1, length)).transpose(0, 1) for part in (query, key, value))
    return _causal(*parts, scale=scale, dropout=dropout).flatten(0, 1)[None]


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
    examples = zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True)
    outputs = [
        _causal(*own, scale=scale, dropout=dropout, window=sliding_window) for own in examples
    ]
    return torch.cat(outputs, dim=1)


def _causal(
    *parts: Tensor, scale: float | None, dropout: float, window: int | None = None
) -> Tensor:
    """SDPA from (batch, heads, tokens, size) to (batch, tokens, heads, size)."""
    query, key, value = parts
    length, mask = query.shape[2], None
    if window and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device)
        mask = mask.tril().triu(1 - window)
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
    return output.transpose(1, 2).to(parts[0].dtype)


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
