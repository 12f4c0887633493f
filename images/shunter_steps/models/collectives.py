"""Collectives that autograd can differentiate."""

from typing import Any

import torch
import torch.distributed as dist

Tensor = torch.Tensor


def summed(part: Tensor, group: Any) -> Tensor:
    """The sum over the ranks, each of which goes on to compute the same with it."""
    total: Tensor = _Sum.apply(part, group)  # type: ignore[no-untyped-call]
    return total


def with_summed_gradient(shared: Tensor, group: Any) -> Tensor:
    """A tensor that all ranks have, and with which each goes on to compute its own part."""
    same: Tensor = _SumGradient.apply(shared, group)  # type: ignore[no-untyped-call]
    return same


def all_to_all(
    rows: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Exchange rows with each rank in turn: so many as the lists say, or else equal shares."""
    found: Tensor = _AllToAll.apply(rows, group, sent, received)  # type: ignore[no-untyped-call]
    return found


def _reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, group: Any) -> Tensor:
        total = _reduced(part, group)
        # Compiled by PyTorch 2.11, a result that was changed in place would get no gradient.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shared: Tensor, group: Any) -> Tensor:
        context.group = group
        return shared.view_as(shared)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _reduced(gradient, context.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, group: Any, sent: list[int] | None, received: list[int] | None
    ) -> Tensor:
        context.way_back = (group, received, sent)
        found = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(found, rows.contiguous(), received, sent, group)
        return found

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *context.way_back), None, None, None
