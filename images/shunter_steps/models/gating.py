"""SwiGLU that computes its activation again on the way back, and so keeps a quarter less."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

Tensor = torch.Tensor


def use_lean_gating(model: Any) -> None:
    if getattr(model.config, "hidden_act", None) != "silu":
        return
    for module in model.modules():
        if hasattr(module, "gate_proj"):
            module.forward = partial(_feed_forward, module)


def _feed_forward(layers: Any, inputs: Tensor) -> Any:
    gated = _Gated.apply(layers.gate_proj(inputs), layers.up_proj(inputs))  # type: ignore[no-untyped-call]
    return layers.down_proj(gated)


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
