"""Tensor parallelism, and which shard of a parameter each rank holds.

Ranks hold plain tensors, so FSDP, fp8 and the compiler see an ordinary, narrower model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import functional

from shunter.training.families import FAMILIES, ParallelStyle
from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter_steps.models.collectives import summed, with_summed_gradient
from shunter_steps.models.world import World


def parallel_style(model_type: str, parameter: str) -> ParallelStyle | None:
    """The entry of the family's `parallel_plan` for the module that holds this parameter."""
    plan = FAMILIES[model_type].parallel_plan or {}
    return next((plan[word] for word in parameter.split(".") if word in plan), None)


def shard_dimension(model_type: str, parameter: str) -> int | None:
    """The dimension along which tensor parallelism shards a parameter. None if it does not."""
    style = parallel_style(model_type, parameter)
    return 0 if style == "colwise" else 1 if style == "rowwise" else None


def tensor_shard_dimension(name: str, model: Any, world: World) -> int | None:
    return shard_dimension(model.config.model_type, name) if world.tensor > 1 else None


def is_expert(name: str) -> bool:
    return ".experts." in name


def part_of(name: str, model: Any, world: World) -> tuple[int | None, int, int]:
    """The dimension in which tensor or expert parallelism cuts a parameter, if it does.

    With it come the number of this rank's part, and the count of parts.
    """
    if world.expert > 1 and is_expert(name):
        return 0, world.expert_rank, world.expert
    return tensor_shard_dimension(name, model, world), world.tensor_rank, world.tensor


def shard_layers(model: Any, world: World) -> None:
    """Apply tensor parallelism to a model on the meta device."""
    group = world.mesh.get_group("tensor")
    for name, parameter in model.named_parameters():
        if (dimension := tensor_shard_dimension(name, model, world)) is not None:
            parameter.data = parameter.data.chunk(world.tensor, dimension)[0].clone()

    def share_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (with_summed_gradient(args[0], group), *args[1:]), kwargs
        return args, kwargs | {
            "hidden_states": with_summed_gradient(kwargs["hidden_states"], group)
        }

    for name, module in model.named_modules():
        ending = name.rpartition(".")[2]
        if ending in ("self_attn", "mlp") or (ending == "lm_head" and world.is_last_stage):
            module.register_forward_pre_hook(share_input, with_kwargs=True)
        elif parallel_style(model.config.model_type, ending) == "rowwise":
            module.register_forward_hook(lambda _, __, output: summed(output, group))
    if whole := model.model.embed_tokens:
        model.model.embed_tokens = _VocabParallelEmbedding(whole, world)


def vocab_parallel_cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, world: World
) -> torch.Tensor:
    """Each token's cross-entropy, given this rank's shard of the logits. 0 for negative labels."""
    group, own = world.mesh.get_group("tensor"), labels - world.tensor_rank * logits.shape[1]
    inside = (own >= 0) & (own < logits.shape[1])
    chosen = logits.gather(1, (own * inside)[:, None])[:, 0] * inside
    part = logits.logsumexp(dim=1)
    dist.all_reduce(largest := part.detach().clone(), dist.ReduceOp.MAX, group)
    mass, chosen = summed(torch.stack([(part - largest).exp(), chosen]), group)
    losses: torch.Tensor = mass.log() + largest - chosen
    return losses * (labels >= 0)


def vocab_parallel_argmax(logits: torch.Tensor, world: World) -> torch.Tensor:
    """Each row's likeliest token, given this rank's shard of the logits."""
    own, tokens = logits.max(dim=1)
    if world.tensor > 1:
        group, width = world.mesh.get_group("tensor"), logits.shape[1]
        dist.all_reduce(largest := own.clone(), dist.ReduceOp.MAX, group)
        tokens = torch.where(
            own < largest, world.tensor * width, tokens + world.tensor_rank * width
        )
        dist.all_reduce(tokens, dist.ReduceOp.MIN, group)
    return tokens


class _VocabParallelEmbedding(torch.nn.Module):
    def __init__(self, whole: torch.nn.Embedding, world: World) -> None:
        super().__init__()
        self.weight, self._group = whole.weight, world.mesh.get_group("tensor")
        self._rows, self._first = len(whole.weight), world.tensor_rank * len(whole.weight)
        padding = -1 if whole.padding_idx is None else whole.padding_idx - self._first
        self._padding = padding if 0 <= padding < self._rows else None

    def forward(self, tokens: torch.Tensor) -> Any:
        inside = (tokens >= self._first) & (tokens < self._first + self._rows)
        found = functional.embedding((tokens - self._first) * inside, self.weight, self._padding)
        return summed(found * inside[..., None], self._group)


@dataclass(frozen=True)
class Shard:
    """A rectangular block of a parameter whose full shape is `whole`."""

    whole: tuple[int, ...]
    spans: tuple[slice, ...]

    @classmethod
    def entire(cls, shape: Sequence[int]) -> "Shard":
        return cls(tuple(shape), tuple(slice(0, size) for size in shape))

    @classmethod
    def of(
        cls, parameter: torch.Tensor, world: World, name: str = "", model: Any = None
    ) -> "Shard":
        """This rank's block: of its part of the named parameter, the rows that FSDP gives it."""
        spread = world.expert if is_expert(name) else 1
        index, count = world.shard // spread, world.shards // spread
        share = math.ceil(parameter.shape[0] / count)  # as in torch.chunk
        rows = slice(share * index, share * (index + 1))
        return cls.within(parameter.shape, rows, *part_of(name, model, world))

    @classmethod
    def within(
        cls, shape: Sequence[int], rows: slice, dimension: int | None, rank: int, ranks: int
    ) -> "Shard":
        """Some `rows` of a tensor-parallel rank's part of a parameter. The part has `shape`."""
        whole, spans = list(shape), [range(size) for size in shape]
        if dimension is not None:
            whole[dimension] *= ranks
            spans[dimension] = range(rank * shape[dimension], (rank + 1) * shape[dimension])
        spans[0] = spans[0][rows]
        return cls(tuple(whole), tuple(slice(span.start, span.stop) for span in spans))

    @property
    def shape(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]


ShardReader = Callable[[str, Shard], torch.Tensor]
"""Returns a shard of the parameter with this name."""


def whole_names(name: str, model: Any) -> list[str]:
    """A parameter's names in the whole model. A stage may hold only one of a tied pair."""
    is_tied = model.config.tie_word_embeddings and name in (EMBEDDINGS, HEAD)
    return [EMBEDDINGS, HEAD] if is_tied else [name]


def is_replica(name: str, model: Any, world: World) -> bool:
    """True if another rank holds the same values, and is the one to count and save them."""
    tied_head = name == HEAD and world.pipeline > 1 and model.config.tie_word_embeddings
    return tied_head or (
        world.tensor_rank > 0 and tensor_shard_dimension(name, model, world) is None
    )


def placed_like(parameter: torch.Tensor, own: torch.Tensor, world: World) -> torch.Tensor:
    """Give this rank's values the device, dtype and placements of `parameter`."""
    dtype = parameter.dtype if own.is_floating_point() else own.dtype  # NF4's bytes stay bytes
    own = own.to(world.device, dtype).contiguous()
    if not isinstance(parameter, DTensor):
        return own
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        own, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
