"""Fused, memory-saving and fp8 replacements for parts of a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.nn import functional

Tensor = torch.Tensor


def fuse_norms(model: Any) -> None:
    """Use PyTorch's RMSNorm, which on a GPU is one kernel and saves no fp32 copy of its input."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            has_plain_scale = hasattr(module, "variance_epsilon")
            override(module, forward=_normalize if has_plain_scale else _normalize_with_offset)


def _normalize(norm: Any, hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _normalize_with_offset(norm: Any, hidden: Tensor) -> Tensor:
    """Gemma and Qwen3.5 scale by 1 + weight, a sum that bf16 could not hold."""
    normalized = functional.rms_norm(hidden, hidden.shape[-1:], None, norm.eps)
    return torch.addcmul(normalized, normalized, norm.weight)


def cast_on_use(model: Any, dtype: torch.dtype) -> None:
    """Compute in `dtype` with fp32 weights, as FSDP's mixed precision does, but without FSDP."""
    for module in model.modules():
        if names := [n for n, p in module.named_parameters(recurse=False) if p.requires_grad]:
            override(module, **{name: _cast(name, dtype) for name in names})


@contextmanager
def holding_casts(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Cast the trained weights once for many passes without gradients, and not in each."""
    slots = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad and parameter.dtype != dtype
    ]
    try:
        casts = {parameter: parameter.detach().to(dtype) for *_, parameter in slots}
        for parameters, name, parameter in slots:
            parameters[name] = casts[parameter]
        yield
    finally:
        for parameters, name, parameter in slots:
            parameters[name] = parameter


@cache
def _cast(name: str, dtype: torch.dtype) -> property:
    return property(lambda module: module._parameters[name].to(dtype))


def override(module: torch.nn.Module, **members: Any) -> None:
    """Replace members by a shared subclass. Set on the instance, they would cost a graph each."""
    kind: type = type(module)
    module.__class__ = _subclass(kind, **members)


@cache
def _subclass(kind: type, **members: Any) -> type:
    return type(kind.__name__, (kind,), members)


def use_lean_gating(model: Any) -> None:
    """Recompute SwiGLU's activation in the backward pass, which saves a quarter of its memory."""
    if getattr(model.config, "hidden_act", None) != "silu":
        return
    for module in model.modules():
        if hasattr(module, "gate_proj"):
            override(module, forward=_feed_forward)


def _feed_forward(layers: Any, inputs: Tensor) -> Any:
    gate, up = layers.gate_proj(inputs), layers.up_proj(inputs)
    if torch.compiler.is_compiling():  # it recomputes by itself, and caches no graph with `_Gated`
        return layers.down_proj(functional.silu(gate) * up)
    return layers.down_proj(_Gated.apply(gate, up))  # type: ignore[no-untyped-call]


def lean_swiglu(gate_and_up: Tensor) -> Tensor:
    return _Gated.apply(*gate_and_up.chunk(2, dim=-1))  # type: ignore[no-untyped-call,no-any-return]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        of_gate = torch.ops.aten.silu_backward(gradient * up, gate)
        return of_gate, functional.silu(gate).mul_(gradient)


_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16


def use_fp8(model: Any) -> None:
    """Run the decoder layers' matmuls in fp8, with one scale per operand. Weights are unchanged."""
    for module in model.model.layers.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Fp8Linear


class _Fp8Linear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % _MULTIPLE))
        output = _Fp8Matmul.apply(padded, self.weight)  # type: ignore[no-untyped-call]
        outputs: torch.Tensor = output[: len(rows)].unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return _times_transposed(inputs, _VALUES, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, weight = context.saved_tensors
        return (
            _times_transposed(gradient, _GRADIENTS, weight.T),
            _times_transposed(gradient.T, _GRADIENTS, inputs.T),
        )


def _times_transposed(left: torch.Tensor, kind: torch.dtype, right: torch.Tensor) -> torch.Tensor:
    """Compute `left @ right.T`. The kernel needs a row-major and a column-major operand."""
    left_fp8, left_scale = _scaled(left, kind)
    right_fp8, right_scale = _scaled(right, _VALUES)
    return torch._scaled_mm(left_fp8, right_fp8.T, left_scale, right_scale, out_dtype=left.dtype)


def _scaled(tensor: torch.Tensor, kind: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(kind).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(kind).contiguous(), scale
