"""Counts the memory, operations, FLOPs and collectives of code that runs on fake tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_BLOCK = 512  # CUDA's allocator rounds each tensor up to this
# PyTorch has no FLOP formula for these, so each takes that of an operator with the same operands.
_COUNTED_AS = {
    aten.addmm_: aten.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}
_NO_TRAFFIC = ("recv_", "wait_tensor", "_wrap_tensor_autograd")


def _grouped_flops(left: torch.Tensor, right: torch.Tensor, *_: Any, **__: Any) -> int:
    return 2 * left.numel() * right.shape[-1]  # each row meets one matrix


_FORMULAS = {**flop_registry, aten._grouped_mm: _grouped_flops}


@dataclass(frozen=True)
class Work:
    """What some operations cost."""

    operations: float = 0
    flops: float = 0
    collective_bytes: float = 0
    """The size of the whole tensors that are gathered, reduced or sent."""

    @classmethod
    def of(cls, operator: Any, args: Any, kwargs: Any, result: Any) -> Self:
        packet = operator.overloadpacket
        formula = _FORMULAS.get(_COUNTED_AS.get(packet, packet))
        moves = "c10d" in operator.namespace and packet.__name__ not in _NO_TRAFFIC
        return cls(
            operations=1,
            flops=formula(*args, **kwargs, out_val=result) if formula else 0,
            collective_bytes=max(t.nbytes for t in tensors_in((args, result))) if moves else 0,
        )

    def plus(self, other: "Work", times: float = 1) -> "Work":
        names = (field.name for field in fields(self))
        return Work(*(getattr(self, name) + times * getattr(other, name) for name in names))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _has_no_value(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def allocated(storage: torch.UntypedStorage) -> int:
    return -(-storage.nbytes() // _BLOCK) * _BLOCK


class Meter(TorchDispatchMode):
    """A dispatch mode that adds up each operation's work, and the storages that are alive.

    PyTorch's MemTracker and FlopCounterMode hook every module, which keeps layers from compiling.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work, self.live, self.peak = Work(), 0, 0
        self._sizes: dict[int, int] = {}
        self._is_paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor calls back with its local tensors
        if operator is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # asked so often that the usual way is slow
        kwargs = kwargs or {}
        if self._is_paused or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default and _has_no_value(args[0]):
            self.work = self.work.plus(Work(operations=1))
            return 4.0  # a loss, or a norm that gets clipped
        result = operator(*args, **kwargs)
        self.work = self.work.plus(Work.of(operator, args, kwargs, result))
        for tensor in tensors_in(result):
            self.track(tensor)
        return result

    def track(self, tensor: torch.Tensor) -> None:
        if (
            tensor.device.type != "meta"
            and id(storage := tensor.untyped_storage()) not in self._sizes
        ):
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage))
            self._update(storage)

    def reach(self, extra: int) -> None:
        """Count `extra` bytes toward the peak, beside the tensors that are alive."""
        self.peak = max(self.peak, self.live + extra)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Enter the mode, and watch `resize_`, by which FSDP frees memory without a dispatch."""
        resize = torch.UntypedStorage.resize_

        def watched(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            if id(storage) in self._sizes:
                self._update(storage)
            return result

        torch.UntypedStorage.resize_ = watched  # type: ignore[method-assign,assignment]
        try:
            with self:
                yield self
        finally:
            del torch.UntypedStorage.resize_

    def _update(self, storage: torch.UntypedStorage) -> None:
        size = allocated(storage)
        self.live += size - self._sizes[id(storage)]
        self._sizes[id(storage)] = size
        self.reach(0)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
