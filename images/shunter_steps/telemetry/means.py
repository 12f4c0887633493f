"""The means of an objective's metrics, over micro-batches and ranks."""

from collections.abc import Iterable
from typing import Any

Totals = dict[str, tuple[float, int]]
"""The sum and the number of each metric's values."""


class Means:
    """Collects values by name. Tensors stay on their device until the totals are read."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, Any, int]] = []

    def add(self, name: str, values: Any) -> None:
        """Add a one-dimensional array or tensor."""
        self._parts.append((name, values.sum(), len(values)))

    def merge(self, others: Iterable[Totals]) -> None:
        self._parts += [(name, *total) for totals in others for name, total in totals.items()]

    def totals(self) -> Totals:
        totals: Totals = {}
        for name, total, count in self._parts:
            before, counted = totals.get(name, (0.0, 0))
            totals[name] = before + float(total), counted + count
        return totals

    def values(self) -> dict[str, float]:
        """The means. A metric without a value is left out."""
        return {name: total / count for name, (total, count) in self.totals().items() if count}
