"""Cuts each layer's matrices, and the vocabulary, among neighbouring processes.

Each holds plain tensors, so FSDP, fp8 and the compiler see an ordinary, narrower model.
"""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from shunter_steps.models.world import World

_BY_OUTPUT = re.compile(r"(^|\.)(q_proj|k_proj|v_proj|gate_proj|up_proj|embed_tokens|lm_head)\.")
_BY_INPUT = re.compile(r"\.(o_proj|down_proj)\.")
_PER_HEAD = re.compile(r"\.[qk]_norm\.")


def cut_dimension(name: str) -> int | None:
    """None for a parameter that every process holds whole."""
    return 0 if _BY_OUTPUT.search(name) else 1 if _BY_INPUT.search(name) else None


def sees_only_own_heads(name: str) -> bool:
    """Such a parameter is whole in every process, but its gradient is the sum of theirs."""
    return bool(_PER_HEAD.search(name))


def cut_layers(model: Any, world: World) -> None:
    """`model` is still on the meta device."""
    group = world.mesh.get_group("tensor")
    for name, parameter in model.named_parameters():
        if (dimension := cut_dimension(name)) is not None:
            parameter.data = parameter.data.chunk(world.tensor, dimension)[0].clone()

    def share_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (_SumGradient.apply(args[0], group), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": _SumGradient.apply(kwargs["hidden_states"], group)}

    for name, module in model.named_modules():
        ending = name.rpartition(".")[2]
        if ending in ("self_attn", "mlp") or (ending == "lm_head" and world.is_last_stage):
            module.register_forward_pre_hook(share_input, with_kwargs=True)
        elif ending in ("o_proj", "down_proj"):
            module.register_forward_hook(lambda _, __, output: _Sum.apply(output, group))
    if whole := model.model.embed_tokens:
        model.model.embed_tokens = _EmbeddingPart(whole, world)


def cross_entropy_in_parts(
    logits: torch.Tensor, labels: torch.Tensor, world: World
) -> torch.Tensor:
    """Summed over the labels that are not negative. `logits` are our part of each row."""
    group, own = world.mesh.get_group("tensor"), labels - world.tensor_rank * logits.shape[1]
    inside = (own >= 0) & (own < logits.shape[1])
    chosen = logits.gather(1, (own * inside)[:, None])[:, 0] * inside
    part = logits.logsumexp(dim=1)
    dist.all_reduce(largest := part.detach().clone(), dist.ReduceOp.MAX, group)
    mass, chosen = _Sum.apply(torch.stack([(part - largest).exp(), chosen]), group)
    losses: torch.Tensor = mass.log() + largest - chosen
    return (losses * (labels >= 0)).sum()


class _EmbeddingPart(torch.nn.Module):
    def __init__(self, whole: torch.nn.Embedding, world: World) -> None:
        super().__init__()
        self.weight, self._group = whole.weight, world.mesh.get_group("tensor")
        self._rows, self._first = len(whole.weight), world.tensor_rank * len(whole.weight)
        padding = -1 if whole.padding_idx is None else whole.padding_idx - self._first
        self._padding = padding if 0 <= padding < self._rows else None

    def forward(self, tokens: torch.Tensor) -> Any:
        inside = (tokens >= self._first) & (tokens < self._first + self._rows)
        found = functional.embedding((tokens - self._first) * inside, self.weight, self._padding)
        return _Sum.apply(found * inside[..., None], self._group)


def _summed(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: torch.Tensor, group: Any) -> torch.Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _SumGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shared: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        return shared.view_as(shared)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(gradient, context.group), None


_Sum: Any = _SumFunction
_SumGradient: Any = _SumGradientFunction
