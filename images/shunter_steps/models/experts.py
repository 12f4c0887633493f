"""A mixture's experts as grouped products, in one process or spread over several."""

from collections.abc import Callable
from typing import Any

import torch

from shunter.training.families import FAMILIES
from shunter_steps.models.collectives import all_to_all
from shunter_steps.models.grouped import GroupedLinear, Groups
from shunter_steps.models.kernels import lean_swiglu
from shunter_steps.models.parallel import is_expert
from shunter_steps.models.world import World

Tensor = torch.Tensor


class Experts(torch.nn.Module):
    """Takes the place of transformers' module, which holds each projection as one 3-D tensor."""

    gate_up_proj: torch.nn.Module
    down_proj: torch.nn.Module

    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        is_transposed = FAMILIES[config.model_type].experts == "transposed"
        self.count = self._own = original.num_experts
        for name in ("gate_up_proj", "down_proj"):
            sizes = getattr(original, name).shape[1:]
            inputs, outputs = sizes if is_transposed else reversed(sizes)
            has_bias = hasattr(original, f"{name}_bias")
            self.add_module(name, GroupedLinear(self.count, inputs, outputs, has_bias))
        is_swiglu = FAMILIES[config.model_type].swiglu and config.hidden_act == "silu"
        self._gate = lean_swiglu if is_swiglu else original._apply_gate
        self._group: Any = None

    def spread(self, world: World) -> None:
        self._own, self._group = self.count // world.expert, world.expert_mesh.get_group("expert")

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        compute = self._elsewhere if self._group else self._here
        outputs = _sorted_by(chosen.flatten(), hidden, compute).unflatten(0, chosen.shape)
        return torch.sum(outputs * weights[..., None].to(outputs.dtype), 1)

    def _here(self, rows: Tensor, experts: Tensor) -> Tensor:
        groups = Groups.of(experts, self._own)
        outputs: Tensor = self.down_proj(self._gate(self.gate_up_proj(rows, groups)), groups)
        return outputs

    def _elsewhere(self, rows: Tensor, experts: Tensor) -> Tensor:
        """Send each row to the rank that has its expert, and take the results back."""
        ends = Groups.of(experts, self.count).ends.long()
        counts = ends.diff(prepend=ends.new_zeros(1))
        theirs = all_to_all(counts, self._group)
        sent, received = rows_by_rank(torch.stack([counts, theirs]), self._own, len(rows))
        numbers = torch.arange(self.count, device=rows.device) % self._own
        own = numbers.repeat_interleave(theirs, output_size=sum(received))
        outputs = _sorted_by(own, all_to_all(rows, self._group, sent, received), self._here)
        return all_to_all(outputs, self._group, received, sent)


def rows_by_rank(counts: Tensor, experts_per_rank: int, rows: int) -> list[list[int]]:
    """The rows to and from each rank, of `rows` sent. The host waits here for the device."""
    return counts.view(2, -1, experts_per_rank).sum(2).tolist()


def use_grouped_experts(model: Any) -> None:
    """Replace the experts of a model on the meta device."""
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, Experts(module, model.config))


def spread_experts(model: Any, world: World) -> list[Experts]:
    """Keep only this rank's experts, with their adapters. The model is on the meta device."""
    for name, parameter in model.named_parameters():
        if is_expert(name):
            parameter.data = parameter.data.chunk(world.expert)[0].clone()
    modules = [module for module in model.modules() if isinstance(module, Experts)]
    for module in modules:
        module.spread(world)
    return modules


def _sorted_by(
    experts: Tensor, rows: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Compute on rows in the order of their experts. Each row has the same number of them."""
    ordered, order = experts.sort(stable=True)
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    copies = len(experts) // len(rows) if len(rows) else 1
    outputs = compute(_Reordered.apply(rows, order, places, copies), ordered)  # type: ignore[no-untyped-call]
    return _Reordered.apply(outputs, places, order, 1)  # type: ignore[no-untyped-call,no-any-return]


class _Reordered(torch.autograd.Function):
    """Copies of rows in a new order. Autograd's own backward would add atomically, in bf16."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, places: Tensor, copies: int) -> Tensor:
        context.save_for_backward(places)
        context.copies = copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = gradient.index_select(0, context.saved_tensors[0])
        if context.copies > 1:
            found = found.unflatten(0, (-1, context.copies)).sum(1)
        return found, None, None, None
