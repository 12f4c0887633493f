"""Rounds fp32 weights to 16 bits without undoing the training that they hold."""

import math
import zlib
from collections.abc import Iterable

import torch

MIN_KEPT = 0.9
"""Rounding to the nearest value will do if it keeps this share of an update."""
_ELEMENTS_AT_ONCE = 2**24


def kept_share(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], dtype: torch.dtype) -> float:
    """The share of the update that survives rounding, from pairs of base and trained matrices.

    It is the rounded update's projection on the true one. Rounding also adds noise, which matters
    far less: it points in no direction that the model has learnt.
    """
    kept = total = 0.0
    blocks = (
        block
        for pair in pairs
        for block in zip(*(each.flatten().split(_ELEMENTS_AT_ONCE) for each in pair), strict=True)
    )
    for before, after in blocks:
        update = after.float() - before.float()
        rounded = after.to(dtype).float() - before.to(dtype).float()
        kept += float((rounded * update).sum())
        total += float(update.square().sum())
    return kept / total if 0 < total < math.inf and math.isfinite(kept) else 1.0


def round_stochastically(
    values: torch.Tensor, dtype: torch.dtype, name: str, first_row: int = 0
) -> torch.Tensor:
    """Round up or down with the odds that make the mean exact, so that a small update survives.

    `values` are the rows of the parameter `name` from `first_row` on. The result depends on nothing
    else, so it is the same under any topology. A value that `dtype` holds exactly stays as it is.
    """
    if values.dtype != torch.float32 or dtype == torch.float32 or not values.numel():
        return values.to(dtype)
    matrix, generator = values.reshape(len(values), -1), torch.Generator()
    generator.manual_seed(zlib.crc32(name.encode()))
    # The sum of a column's draw and a row's is uniform modulo 1, and independent of any other's.
    of_columns = torch.rand(matrix.shape[1], generator=generator)
    of_rows = torch.rand(first_row + len(matrix), generator=generator)[first_row:, None]
    result, rows = matrix.to(dtype), max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])
    for exact, nearest, own in zip(
        *(t.split(rows) for t in (matrix, result, of_rows)), strict=True
    ):
        error = exact - nearest
        other = nearest.nextafter((error.sign() * math.inf).to(dtype))
        odds = error / (other.float() - nearest)  # NaN if there is no error
        nearest.copy_(torch.where((own + of_columns).frac_() < odds, other, nearest))
    return result.view(values.shape)
