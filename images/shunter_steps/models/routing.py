"""The routers' balancing loss (Fedus et al., 2022), and the experts' load, over a global batch.

The loss is E x the sum over E experts of each one's share of the tokens x its mean probability.
Only the probabilities have a gradient, for which the shares must be known before the first
micro-batch. So the gradient takes them from the previous step, and no layout changes it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shunter_steps.models.world import World

Tensor = torch.Tensor


class Routing:
    """What the routers do in one pass. FSDP would copy a dataclass, and cast its tensors."""

    def __init__(self, weights: Tensor, slopes: Tensor | None) -> None:
        self.weights = weights
        """For each token, the number of examples that it stands for."""
        self.slopes = slopes
        """By layer and expert, the loss's derivative by one token's probability."""
        self.totals: dict[int, Tensor] = {}
        """By layer: each expert's tokens, and the sum of its probabilities."""


def watch_routers(model: Any) -> None:
    """Make the layers follow their `routing` argument."""
    for index, layer in enumerate(model.model.layers):
        if hasattr(block := getattr(layer, "mlp", None), "experts"):
            router = block.router if hasattr(block, "router") else block.gate  # type: ignore[union-attr]
            router.register_forward_hook(partial(_after_routing, index))
            layer.forward = partial(_with_routing, layer.forward, router)


def _with_routing(
    forward: Any, router: Any, *args: Any, routing: Routing | None = None, **inputs: Any
) -> Any:
    router.routing = routing  # set anew when the layer is recomputed, perhaps passes later
    return forward(*args, **inputs)


def _after_routing(layer: int, router: Any, _: Any, outputs: tuple[Tensor, ...]) -> Any:
    (logits, scores, chosen), routing = outputs, router.routing
    if not routing:
        return outputs
    with torch.set_grad_enabled(torch.is_grad_enabled() and routing.slopes is not None):
        sums = routing.weights @ logits.softmax(1, dtype=torch.float32)
    weights = routing.weights.repeat_interleave(chosen.shape[1])
    counts = torch.zeros_like(sums).index_add_(0, chosen.flatten(), weights)
    routing.totals[layer] = torch.stack([counts, sums.detach()])
    if sums.requires_grad:
        scores = _WithSlopes.apply(scores, sums, routing.slopes[layer])  # type: ignore[no-untyped-call]
    return logits, scores, chosen


class _WithSlopes(torch.autograd.Function):
    """Gives `sums` the gradient `slopes` when `scores` get theirs, in any pipeline stage."""

    @staticmethod
    def forward(context: Any, scores: Tensor, sums: Tensor, slopes: Tensor) -> Tensor:
        context.slopes = slopes
        return scores.view_as(scores)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, context.slopes, None


@dataclass
class Balancer:
    """The balancing loss of a run. Its `load` is all that one step leaves for the next."""

    layers: int
    experts: int
    weight: float
    pools_layers: bool
    """True to average the layers before the product, as transformers does, and not after it."""
    world: World
    load: Tensor | None = None
    """By layer and expert, the share of the last batch's tokens."""

    def slopes(self, tokens: int) -> Tensor | None:
        """For a batch of so many tokens, given that FSDP averages the gradients."""
        if self.load is None or not self.weight or not tokens:
            return None
        sparse = self.load.any(1).sum()
        load = (self.load.sum(0) / sparse).expand_as(self.load) if self.pools_layers else self.load
        return load * (self.weight * self.experts * self.world.shards / tokens) / sparse

    def update(self, passes: Iterable[Routing], tokens: int) -> dict[str, float]:
        """Take the load of a whole batch, and return its metrics. A collective."""
        if not tokens:
            return {}
        totals = torch.zeros(self.layers, 2, self.experts, device=self.world.device)
        for routing in passes:
            for layer, own in routing.totals.items():
                totals[layer] += own
        if self.world.size > 1:
            dist.all_reduce(totals)
        self.load = totals[:, 0] / tokens
        return self._metrics(totals / tokens)

    def _metrics(self, shares: Tensor) -> dict[str, float]:
        sparse = {n: own for n, own in enumerate(shares.cpu()) if own.any()}
        together = torch.stack(list(sparse.values()))
        together = together.mean(0, keepdim=True) if self.pools_layers else together
        loads = {
            f"expert_load/{n}": float(own[0].max() / own[0].mean()) for n, own in sparse.items()
        }
        loss = self.experts * float(together.prod(1).sum(1).mean())
        return {"router_loss": loss, "expert_load": max(loads.values()), **loads}
