"""Qwen3.5's Gated DeltaNet for packed examples: its convolution and state start anew in each."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from shunter_steps.models.attention import SharedPrefix
from shunter_steps.models.kernels import override
from shunter_steps.models.kv_cache import KVCache

Tensor = torch.Tensor
_QWEN3_5 = "transformers.models.qwen3_5.modeling_qwen3_5"
_CHUNK = 64  # the delta rule pads to a multiple of this
# It is recomputed so many tokens at a time, as its backward pass is quadratic in their number.
_SEGMENT = 512
_MOST_PADDING = 0.25


class _Batches(NamedTuple):
    """Examples as batches of similar lengths, which are padded at their ends."""

    tokens: list[Tensor]
    """For each batch, the index of each token among those of all examples."""
    lengths: list[Tensor]
    places: Tensor
    """For each token, its index in the flattened batches."""
    rows: Tensor
    """For each example, its index among the rows of all batches."""


def keep_examples_apart(model: Any) -> None:
    for name, module in model.named_modules():
        if name.endswith(".linear_attn"):
            override(module, forward=_forward)


def _forward(
    layer: Any,
    hidden_states: Tensor,
    *,
    example_lengths: Sequence[int] = (),
    shared_prefix: SharedPrefix | None = None,
    kv_cache: KVCache | None = None,
    **_: Any,
) -> Any:
    hidden = hidden_states[0]
    rates = functional.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    decay, beta = -layer.A_log.float().exp() * rates, layer.in_proj_b(hidden).sigmoid()
    inputs = (layer.in_proj_qkv(hidden), decay, beta)
    if kv_cache and not kv_cache.prompts:
        output = _next_token(layer, *(each[:, None] for each in inputs), *kv_cache.states(layer))
    else:
        batches = _batches(tuple(kv_cache.prompts if kv_cache else example_lengths), hidden.device)
        outputs, *states = zip(*_in_batches(layer, inputs, batches, shared_prefix), strict=True)
        places = batches.places[shared_prefix.kept] if shared_prefix else batches.places
        output = torch.cat(outputs).index_select(0, places)
        if kv_cache:
            kv_cache.keep_states(layer, *(torch.cat(each)[batches.rows] for each in states))
    gates = layer.in_proj_z(hidden)
    normed = layer.norm(*(each.reshape(-1, layer.head_v_dim) for each in (output, gates)))
    return layer.out_proj(normed.view(1, len(hidden), -1))


def _in_batches(
    layer: Any, inputs: Sequence[Tensor], batches: _Batches, prefix: SharedPrefix | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each batch's outputs, its convolution's last inputs, and its last states."""
    history = layer.conv_kernel_size - 1
    for tokens, lengths in zip(batches.tokens, batches.lengths, strict=True):
        indexes = (prefix.sources[tokens] if prefix else tokens).flatten()
        mixed, *gates = (
            each.index_select(0, indexes).unflatten(0, tokens.shape) for each in inputs
        )
        # Padding must leave the state as it is.
        is_real = (torch.arange(tokens.shape[1], device=tokens.device) < lengths)[..., None]
        mixed, gates = functional.pad(mixed, (0, 0, history, 0)), [g * is_real for g in gates]
        outputs, state = [], None
        for start in range(0, tokens.shape[1], _SEGMENT):
            own = [gate[:, start : start + _SEGMENT] for gate in gates]
            run = partial(_delta_rule, layer, "chunk")
            run = partial(checkpoint, run, use_reentrant=False) if mixed.requires_grad else run
            output, state = run(
                mixed[:, start : start + history + _SEGMENT], *own, state, layer.conv1d.weight
            )
            outputs.append(output)
        last = (lengths + torch.arange(history, device=tokens.device))[..., None]
        assert state is not None
        yield torch.cat(outputs, 1).flatten(0, 1), mixed.detach().take_along_dim(last, 1), state


def _next_token(
    layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor, earlier: Tensor, state: Tensor
) -> Tensor:
    mixed = torch.cat([earlier, mixed], 1)
    output, new = _delta_rule(layer, "recurrent", mixed, decay, beta, state, layer.conv1d.weight)
    earlier.copy_(mixed[:, 1:])
    state.copy_(new)
    return output


def _delta_rule(
    layer: Any,
    form: str,
    mixed: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    kernel: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mixed` begins with the inputs that the convolution needs from before the first token."""
    mixed = ACT2FN[layer.activation](functional.conv1d(mixed.mT, kernel, groups=len(kernel))).mT
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    query, key = (each.unflatten(2, (-1, layer.head_k_dim)) for each in (query, key))
    # transformers' function, which uses flash-linear-attention's kernel if that is installed.
    rule = getattr(import_module(_QWEN3_5), f"torch_{form}_gated_delta_rule")
    found: tuple[Tensor, Tensor] = rule(
        query,
        key,
        value.unflatten(2, (-1, layer.head_v_dim)),
        g=decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return found


@lru_cache(maxsize=4)  # every layer asks for the same
def _batches(example_lengths: tuple[int, ...], device: torch.device) -> _Batches:
    lengths = np.array(example_lengths)
    starts, chunks = lengths.cumsum() - lengths, -(-lengths // _CHUNK)
    groups: list[list[int]] = []
    for example in np.argsort(-lengths, kind="stable"):
        if not groups or chunks[example] < (1 - _MOST_PADDING) * chunks[groups[-1][0]]:
            groups.append([])
        groups[-1].append(example)
    tokens, places, first = [], np.empty(lengths.sum(), np.int64), 0
    for group in groups:
        steps, own = np.arange(lengths[group[0]]), lengths[group, None]
        tokens.append(indexes := starts[group, None] + np.minimum(steps, own - 1))
        places[indexes[steps < own]] = first + np.flatnonzero(steps < own)
        first += indexes.size

    def placed(values: Any) -> Tensor:
        return torch.from_numpy(values).to(device)

    return _Batches(
        list(map(placed, tokens)),
        [placed(lengths[group, None]) for group in groups],
        placed(places),
        placed(np.concatenate(groups).argsort()),
    )
