"""From data files to the examples that are trained on, with a count of what was left out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from shunter.api.settings import Settings
from shunter_steps.prepare.conversations import Unanswered, conversation_of
from shunter_steps.prepare.rows import read_rows
from shunter_steps.prepare.tokenizing import tokenize
from shunter_steps.step import ProgressLog, StepError, log
from shunter_steps.token_store import Example

_WARNINGS_SHOWN = 10


@dataclass
class ExampleReader:
    tokenizer: Any
    settings: Settings
    max_length: int
    vocabulary: int
    skip_unanswered: bool
    counts: Counter[str] = field(
        default_factory=lambda: Counter(rows=0, rows_dropped=0, rows_truncated=0)
    )

    def read(self, files: Mapping[str, Path]) -> Iterator[Example]:
        progress = ProgressLog(None, "rows")
        for name, path in files.items():
            for row in read_rows(path, name):
                try:
                    conversation = conversation_of(row, self.settings)
                except Unanswered as error:
                    if not self.skip_unanswered:
                        raise StepError(f"{error}, or set dataset.skip_unanswered=true") from None
                    self.counts["rows"] += 1
                    self._drop(row.place, "it has no answer")
                    continue
                if conversation:
                    self.counts["rows"] += 1
                    progress.report(self.counts["rows"])
                    yield from self._fitted(
                        tokenize(self.tokenizer, conversation, row.place), row.place
                    )

    def _fitted(self, example: Example, place: str) -> Iterator[Example]:
        tokens, is_target = example.tokens[: self.max_length], example.is_target[: self.max_length]
        if not is_target.any():
            self._drop(place, f"its answer starts after tokenizer.max_seq_len={self.max_length}")
            return
        if tokens.max() >= self.vocabulary:
            raise StepError(
                f"{place} gives token {tokens.max()}, but the model has {self.vocabulary}; "
                "use the model's own tokenizer"
            )
        self.counts["rows_truncated"] += len(example.tokens) > self.max_length
        if self.settings.train_on_input:
            is_target = np.arange(len(tokens)) > 0
        yield Example(tokens, is_target)

    def _drop(self, place: str, why: str) -> None:
        self.counts["rows_dropped"] += 1
        if self.counts["rows_dropped"] <= _WARNINGS_SHOWN:
            log.warning("Left out %s: %s", place, why)
