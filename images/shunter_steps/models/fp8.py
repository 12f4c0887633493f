"""Matrix products in fp8, each operand scaled by its own largest value. Weights are unchanged."""

from typing import Any

import torch
from torch.nn import functional

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16


def use_fp8(model: Any) -> None:
    """The output layer keeps its precision."""
    for module in model.model.layers.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Fp8Linear


class _Fp8Linear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % _MULTIPLE))
        product = _Product.apply(padded, self.weight)  # type: ignore[no-untyped-call]
        outputs: torch.Tensor = product[: len(rows)].unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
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
    """The kernel takes its left operand by rows, and its right by columns."""
    (small_left, left_scale), (small_right, right_scale) = (
        _scaled(left, kind),
        _scaled(right, _VALUES),
    )
    return torch._scaled_mm(
        small_left, small_right.T, left_scale, right_scale, out_dtype=left.dtype
    )


def _scaled(tensor: torch.Tensor, kind: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(kind).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(kind).contiguous(), scale
