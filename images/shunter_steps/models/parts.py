"""Which block of a whole parameter this process holds."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter_steps.models.tensor_parallel import cut_dimension
from shunter_steps.models.world import World


@dataclass(frozen=True)
class Part:
    whole: tuple[int, ...]
    rows: slice
    columns: tuple[slice, ...]
    """Empty for a vector."""

    @classmethod
    def of(cls, name: str, parameter: torch.Tensor, world: World) -> "Part":
        """`parameter` has the shape of a tensor-parallel part, of which FSDP leaves some rows."""
        shape = parameter.shape
        cut = cut_dimension(name) if world.tensor > 1 else None
        whole = tuple(size * (world.tensor if n == cut else 1) for n, size in enumerate(shape))
        first = [size * (world.tensor_rank if n == cut else 0) for n, size in enumerate(shape)]
        share = math.ceil(shape[0] / world.replicas)  # as torch.chunk cuts
        start, stop = (first[0] + min(share * (world.replica + n), shape[0]) for n in (0, 1))
        columns = (slice(at, at + size) for at, size in zip(first[1:], shape[1:], strict=True))
        return cls(whole, slice(start, stop), tuple(columns))

    @property
    def spans(self) -> tuple[slice, ...]:
        return (self.rows, *self.columns)


def whole_names(names: list[str], model: Any) -> list[str]:
    """Those that a parameter has in the whole model. A stage may hold one of a tied pair."""
    is_tied = model.config.tie_word_embeddings and {EMBEDDINGS, HEAD} & set(names)
    return [EMBEDDINGS, HEAD] if is_tied else names


def is_a_copy(name: str, model: Any, world: World) -> bool:
    """Whether another process holds the same values, and answers for them."""
    tied_head = name == HEAD and world.pipeline > 1 and model.config.tie_word_embeddings
    return tied_head or (world.tensor_rank > 0 and cut_dimension(name) is None)


def placed_like(parameter: torch.Tensor, own: torch.Tensor, world: World) -> torch.Tensor:
    own = own.to(world.device, parameter.dtype).contiguous()
    if not isinstance(parameter, DTensor):
        return own
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        own, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
