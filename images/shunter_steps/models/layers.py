"""Runs each decoder layer compiled or eagerly, and with or without activation checkpointing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils.checkpoint import checkpoint

from shunter_steps.models.compiler import Compiler, varying

Tensor = torch.Tensor
Forward = Callable[..., Tensor]
_FILLER_TOKENS = 2


class LayerRunner:
    """Wraps the `forward` of a stage's layers, inside FSDP's hooks.

    Checkpointing is outside the compiled graph. So all layers share one graph, and the number of
    recomputed layers can change without compiling again.
    """

    def __init__(
        self,
        layers: Sequence[torch.nn.Module],
        compiler: Compiler | None,
        has_inner_fsdp: bool = False,
    ) -> None:
        # A compiled layer is recomputed whole, with its last tensor-parallel all-reduce. A rank
        # that failed to compile it must do the same, or the ranks' collectives would not match.
        # And FSDP must see the end of each forward pass that it saw begin.
        self._stops_early = not compiler and not has_inner_fsdp
        self.compiler, self._count, self._recomputed = compiler, len(layers), 0
        for index, layer in enumerate(layers):
            layer.forward = partial(self._forward, index, layer.forward)

    def recompute(self, share: float) -> None:
        """Recompute the first layers: by their backward pass, the others have freed memory."""
        self._recomputed = math.ceil(round(share * self._count, 6))

    def _forward(self, index: int, forward: Forward, hidden: Tensor, **inputs: Any) -> Tensor:
        if not torch.is_grad_enabled():  # evaluation is too short to repay a graph
            return forward(hidden, **inputs)
        compiler = self.compiler
        if compiler and compiler.works and hidden.shape[1] > _FILLER_TOKENS:
            # Under LoRA the first layer's input needs no gradient, which would be another graph.
            tracked = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            with compiler.falling_back():
                compiled = partial(_for_any_lengths, compiler.compiled(forward), **inputs)
                return self._run(index, compiled, tracked)
        return self._run(index, partial(forward, **inputs), hidden)

    def _run(self, index: int, forward: Forward, hidden: Tensor) -> Tensor:
        if index >= self._recomputed:
            return forward(hidden)
        output: Tensor = checkpoint(
            forward, hidden, use_reentrant=False, early_stop=self._stops_early
        )
        return output


def _for_any_lengths(compiled: Forward, hidden: Tensor, **inputs: Any) -> Tensor:
    """Call a compiled layer so that its graph depends on no length and no number of examples."""
    del inputs["example_lengths"]
    if longest := inputs.get("longest_example"):
        inputs["longest_example"] = DynamicInt(longest)
    for tensor in (inputs["example_bounds"], *(inputs["shared_prefix"] or ())):
        varying(tensor)
    for tensor in (hidden, inputs["position_ids"], *inputs["position_embeddings"]):
        varying(tensor, 1)
    return compiled(hidden, **inputs)
