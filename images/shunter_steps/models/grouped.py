"""Linear layers whose rows are sorted into groups, each with a matrix of its own."""

from typing import NamedTuple

import torch
from torch.nn import functional

Tensor = torch.Tensor
ALIGNMENT = 8
"""The kernel needs each row to be a multiple of 16 bytes, which in bf16 is so many numbers."""


class Groups(NamedTuple):
    """The groups of some sorted rows."""

    of_rows: Tensor
    ends: Tensor
    """For each group, the index after its last row, in int32."""

    @classmethod
    def of(cls, of_rows: Tensor, count: int) -> "Groups":
        numbers = torch.arange(count, device=of_rows.device)
        return cls(of_rows, torch.searchsorted(of_rows, numbers, right=True, out_int32=True))

    def stacked(self, weight: Tensor) -> Tensor:
        return torch.unflatten(weight, 0, (len(self.ends), -1))

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its group's matrix."""
        is_aligned = not any(size % ALIGNMENT for size in matrices.shape[1:])
        has_kernel = not rows.is_cuda or torch.cuda.get_device_capability(rows.device) >= (8, 0)
        if is_aligned and has_kernel and len(rows):
            return functional.grouped_mm(rows.contiguous(), matrices, offs=self.ends)
        parts = rows.tensor_split(self.ends[:-1].tolist())
        return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])

    def biases(self, bias: Tensor) -> Tensor:
        return functional.embedding(self.of_rows, self.stacked(bias))


class GroupedLinear(torch.nn.Linear):
    """The groups' matrices are stacked by rows, so FSDP, NF4 and checkpoints see a plain one."""

    def __init__(self, groups: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, groups * outputs, bias, device="meta")
        self.groups = groups

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:  # type: ignore[override]
        outputs = groups.times(rows, groups.stacked(self.weight).mT)
        return outputs if self.bias is None else outputs + groups.biases(self.bias)
