"""Counts the rows with tools, reasoning or masks, and keeps an example of each for the report.

A dataset's first example is often plain chat, and would not show how these are trained on.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from shunter_steps.data.store import Example
from shunter_steps.data.tokenize import marked_text

_LABELS = {
    "tools": "tool definitions",
    "calls": "tool calls",
    "reasoning": "reasoning",
    "masked": "an answer that is context only",
    "undesirable": "an undesirable answer",
}
_SPLIT = "split"
_MAX_CHARACTERS, _MAX_RUN_CHARACTERS, _MAX_RUNS = 2000, 600, 12


class RowFeatures:
    """The features of the rows that were stored so far."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._rows = Counter[str]()
        self._samples: dict[str, list[str]] = {}
        self._row: list[Example] = []  # the current row's first example
        self._in_row = set[str]()

    def add(self, example: Example, features: Collection[str]) -> None:
        """Count a stored example. Those of a row must be added in order."""
        if example.starts_row:
            self._row, self._in_row = [example], set()
        elif _SPLIT not in self._samples:
            self._samples[_SPLIT] = [self._text(each) for each in (*self._row, example)]
        for name in features:
            self._rows[name] += name not in self._in_row
            self._in_row.add(name)
            if name not in self._samples:
                self._samples[name] = [self._text(example)]

    def record(self) -> dict[str, Any]:
        """Return the fields for dataset.json."""
        return {"rows_with": dict(self._rows), "samples": self._samples}

    def _text(self, example: Example) -> str:
        """Decode an example. A long one is shortened within each part, so that its mask shows."""
        if len(text := marked_text(self._tokenizer, example)) <= _MAX_CHARACTERS:
            return text
        runs, half = re.split("(?=«)|(?<=»)", text), _MAX_RUN_CHARACTERS // 2
        if len(runs) > _MAX_RUNS:
            runs[_MAX_RUNS // 2 : -_MAX_RUNS // 2] = [" [...] "]
        return "".join(
            run if len(run) <= _MAX_RUN_CHARACTERS else f"{run[:half]} [...] {run[-half:]}"
            for run in runs
        )


def feature_lines(record: Mapping[str, Any]) -> Iterator[str]:
    """Yield the report's lines on features, without repeating an example that it has shown."""
    rows, samples = record.get("rows_with", {}), record.get("samples", {})
    shown = {source["example"] for source in record.get("sources", [record])}

    def section(heading: str, texts: Sequence[str]) -> Iterator[str]:
        if shown.issuperset(texts):
            yield f"{heading}, as above"
            return
        shown.update(texts)
        for number, text in enumerate(texts):
            yield "And then:" if number else f"{heading}, such as:"
            yield from (f"  | {line}" for line in text.splitlines())

    if _SPLIT in samples:
        heading = "A split row gives several examples"
        heading = heading if record.get("rows_split") else "A pair's chosen answer comes first"
        yield from section(heading, samples[_SPLIT])
    for name, label in _LABELS.items():
        if name in rows:
            yield from section(f"With {label}: {rows[name]:,} row(s)", samples[name])
