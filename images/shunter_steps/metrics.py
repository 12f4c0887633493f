"""metrics.jsonl and the progress line, for either engine."""

import json
from typing import Any

from shunter_steps.step import ProgressLog
from shunter_steps.workspace import Workspace

_SUMS = {"examples": "examples_seen", "tokens": "tokens_seen", "seconds": "seconds"}


class MetricsLog:
    def __init__(self, workspace: Workspace, steps: int, *, synthetic: bool = False) -> None:
        self._label = {"synthetic": True} if synthetic else {}
        self.totals: dict[str, Any] = {}
        self._path = workspace.metrics
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text("")
        self._progress = ProgressLog(steps, "steps")
        self._progress.report(0)

    def add(self, figures: dict[str, Any]) -> None:
        line = {name: value for name, value in figures.items() if value is not None} | self._label
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.totals.setdefault("first_loss", line["loss"])
        self.totals |= {"final_loss": line["loss"], "steps": line["step"]}
        for name, total in _SUMS.items():
            if name in line:
                self.totals[total] = round(self.totals.get(total, 0) + line[name], 4)
        note = f"loss {line['loss']:.4f}, {line['tokens_per_second']:.0f} tokens/s"
        note += ", synthetic data" if self._label else ""
        if "held_out_loss" in line:
            self.totals["held_out_loss"] = line["held_out_loss"]
        if "held_out_loss" in self.totals:
            note += f", held-out loss {self.totals['held_out_loss']:.4f}"
        self._progress.report(line["step"], note)
