"""Runs contenders in turn, and prints medians, spread and ratios as a Markdown table."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

OURS = "Shunter"
Metrics = Mapping[str, float]
"""What one run measured, by the label of each row."""
Runs = Mapping[str, Sequence[Metrics]]
"""By contender."""


@dataclass(frozen=True)
class Row:
    label: str
    unit: str = ""
    digits: int = 0


def in_turn(contenders: Mapping[str, Callable[[], Metrics]], rounds: int) -> Runs:
    """Alternating spreads a drift in the machine's speed over all of them."""
    runs: dict[str, list[Metrics]] = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, measure in contenders.items():
            runs[name].append(figures := measure())
            said = ", ".join(f"{label} {value:.5g}" for label, value in figures.items())
            print(f"Round {number} of {rounds}, {name}: {said}", file=sys.stderr, flush=True)
    return runs


def table(title: str, rows: Sequence[Row], runs: Runs, peer: str | None) -> str:
    """A cell is the median, then the least and the most. The ratio is of the medians."""
    lines = [[title, *runs, *([f"{OURS} ÷ {peer}"] if peer else [])]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        values = {name: [f[row.label] for f in runs[name] if row.label in f] for name in runs}
        cells = [row.label, *(_cell(row, each) for each in values.values())]
        if peer:
            comparable = values[OURS] and values[peer] and median(values[peer])
            cells.append(f"{median(values[OURS]) / comparable:.2f}" if comparable else "")
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + "\n"


def _cell(row: Row, values: Sequence[float]) -> str:
    if not values:
        return ""
    middle, least, most = (f"{pick(values):,.{row.digits}f}" for pick in (median, min, max))
    return f"{middle} {row.unit}".strip() + ("" if least == most else f" ({least} to {most})")
