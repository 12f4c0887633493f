"""From data files to the examples that are trained on, with a count of what was left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from shunter.training.settings import SPLIT, Settings
from shunter_steps.core.step import ProgressLog, StepError, log
from shunter_steps.data.chat_template import ChatTemplate, Rendered
from shunter_steps.data.conversations import NotForTraining, is_blank_row, parse_row
from shunter_steps.data.messages import Unanswered
from shunter_steps.data.rows import read_rows
from shunter_steps.data.store import Example
from shunter_steps.data.text_files import Row
from shunter_steps.data.tokenizing import Tokenized, text_batches, tokenize

_WARNINGS_SHOWN = 10
_COLUMNS_SHOWN = 40
_BATCH_CHARACTERS = 500_000


@dataclass(frozen=True)
class _RowText:
    """One of the texts that a row became."""

    row: int
    place: str
    rendered: Rendered

    @property
    def text(self) -> str:
        return self.rendered.text


@dataclass
class ExampleReader:
    tokenizer: Any
    template: ChatTemplate
    settings: Settings
    max_length: int
    vocabulary: int
    skip_unanswered: bool
    counts: Counter[str] = field(
        default_factory=lambda: Counter(rows=0, rows_dropped=0, rows_truncated=0)
    )
    _is_used: dict[str, bool] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names of all rows' columns, as `used` and `unused`."""
        return {
            which: [name for name, is_used in self._is_used.items() if is_used == wanted]
            for which, wanted in (("used", True), ("unused", False))
        }

    def read(self, files: Mapping[str, Path], split: str) -> Iterator[Example]:
        rows = islice(self._rows(files), *self._bounds(files, split))
        for (_, place), group in groupby(self._tokenized(rows), itemgetter(0)):
            yield from self._fitted(map(itemgetter(1), group), place)

    def _rows(self, files: Mapping[str, Path]) -> Iterator[Row]:
        for name, path in files.items():
            yield from filterfalse(is_blank_row, read_rows(path, name, self.settings))

    def _bounds(self, files: Mapping[str, Path], split: str) -> tuple[int | None, int | None]:
        """Of `train[10:90%]`. Only a share, or a bound from the end, needs the rows counted."""
        found = SPLIT.fullmatch(split)
        assert found
        total = sum(1 for _ in self._rows(files)) if {"%", "-"} & set(split) else 0

        def bound(text: str | None) -> int | None:
            if not text:
                return None
            rows = round(int(text[:-1]) * total / 100) if text[-1] == "%" else int(text)
            return max(0, total + rows) if text[0] == "-" else rows

        return bound(found["start"]), bound(found["stop"])

    def _tokenized(self, rows: Iterable[Row]) -> Iterator[tuple[tuple[int, str], Tokenized]]:
        """Each example with its row's number and place."""
        progress = ProgressLog(None, "rows")
        for batch in text_batches(self._rendered(rows), _BATCH_CHARACTERS):
            examples = tokenize(self.tokenizer, [text.rendered for text in batch])
            yield from zip(((text.row, text.place) for text in batch), examples, strict=True)
            progress.report(self.counts["rows"])

    def _rendered(self, rows: Iterable[Row]) -> Iterator[_RowText]:
        for row in rows:
            self.counts["rows"] += 1
            try:
                content, columns = parse_row(row, self.settings)
            except NotForTraining:
                self.counts["rows_masked"] += 1
                self._drop(f"{row.place} is marked as not to be trained on")
                continue
            except Unanswered as error:
                if not self.skip_unanswered:
                    raise StepError(f"{error}, or set dataset.skip_unanswered=true") from None
                self._drop(str(error).rpartition(";")[0])
                continue
            for name, is_used in columns.items():
                if is_used or (name not in self._is_used and len(self._is_used) < _COLUMNS_SHOWN):
                    self._is_used[name] = is_used
            texts: Iterable[Rendered]
            if isinstance(content, str):
                texts = [Rendered(content, None)]
            else:
                self.counts["rows_with_unanswered_end"] += content.messages[-1].role != "assistant"
                texts = self.template.render(content, row.place, self.settings.train_on_input)
            yield from (_RowText(self.counts["rows"], row.place, text) for text in texts)

    def _fitted(self, examples: Iterable[Tokenized], place: str) -> Iterator[Example]:
        """Cut one row's examples to length, and leave out those that then have no answer."""
        kept, was_cut, length = 0, False, self.max_length
        for example in examples:
            was_cut |= len(example.tokens) > length
            if not example.is_answer[:length].any():
                continue
            if (highest := example.tokens[:length].max()) >= self.vocabulary:
                raise StepError(
                    f"{place} gives token {highest}, but the model has {self.vocabulary}; "
                    "use the model's own tokenizer"
                )
            yield Example(example.tokens[:length], example.is_target[:length], starts_row=not kept)
            kept += 1
        if not kept:
            self._drop(f"{place} has no answer within tokenizer.max_seq_len={length}")
        self.counts["rows_truncated"] += was_cut and kept > 0
        self.counts["rows_split"] += kept > 1

    def _drop(self, why: str) -> None:
        self.counts["rows_dropped"] += 1
        if self.counts["rows_dropped"] <= _WARNINGS_SHOWN:
            log.warning("Left out: %s", why)
