"""One dataset, one tokenizer and the settings that decide their tokens."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from shunter.api.version import VERSION
from shunter.protocol.cache import key_of
from shunter.training.memory import max_length
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.downloads import download_record
from shunter_steps.core.step import StepError, log
from shunter_steps.data.chat_template import TEMPLATE_DATE, ChatTemplate
from shunter_steps.data.data_files import find_data_files
from shunter_steps.data.examples import ExampleReader
from shunter_steps.data.store import Example, clear_store, finish_store, write_examples
from shunter_steps.data.tokenizing import RULES_VERSION, load_tokenizer, marked_text, stop_tokens

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json")
_TOKEN_SETTINGS = {
    *("source", "split", "column_map", "ignore_fields", "new_system_prompt", "train_on_input")
}
_NOTES = {
    "rows_masked": "Marked as not to be trained on, and so dropped: {:,} row(s)",
    "rows_split": "Split, so that each answer has the prompt that it is served with: {:,} row(s)",
    "rows_with_unanswered_end": "Cut after their last answer: {:,} row(s)",
}
_SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class Preparation:
    dataset: Path
    model: Path
    shape: Shape
    settings: Settings
    only: Path | None = None
    """The one file to read, in place of those that `dataset` holds."""
    today: date = TEMPLATE_DATE
    """For a chat template that prints the date."""

    @cached_property
    def files(self) -> dict[str, Path]:
        if self.only:
            return {self.only.name: self.only}
        return self._files_of(self.settings.split.partition("[")[0])

    @cached_property
    def held_out_files(self) -> dict[str, Path]:
        files = self._files_of(split) if (split := self.settings.held_out_split) else {}
        if both := sorted(files.keys() & self.files.keys()):
            raise StepError(f"dataset.held_out: {both[0]} is trained on too; name another split")
        return files

    def key(self) -> str:
        groups = (self.files.values(), self.held_out_files.values(), tokenizer_files(self.model))
        return key_of(
            VERSION,
            RULES_VERSION,
            self.today.isoformat(),
            list(map(digests, groups)),
            self.settings.model_dump(include=_TOKEN_SETTINGS),
            max_length(self.settings, self.shape),
            self._skips_unanswered,
        )

    def write(self, folder: Path) -> None:
        tokenizer = load_tokenizer(self.model)
        length = max_length(self.settings, self.shape)
        template, vocabulary = ChatTemplate(tokenizer, self.today), self.shape.vocabulary
        reader = ExampleReader(
            tokenizer, template, self.settings, length, vocabulary, self._skips_unanswered
        )
        record: dict[str, Any] = {"max_length": length, "stop_tokens": stop_tokens(tokenizer)}
        record["prints_date"] = template.prints_date
        clear_store(folder)
        tokenizer.save_pretrained(folder / "tokenizer")
        log.info("Reading %s", ", ".join([*self.files, *self.held_out_files]))
        counts = write_examples(folder, self._examples(reader, record))
        finish_store(folder, {**counts, **reader.counts, "columns": reader.columns, **record})

    def _examples(self, reader: ExampleReader, record: dict[str, Any]) -> Iterator[Example]:
        """The held-out split's come last."""
        names, split = ", ".join(self.files), self.settings.split
        for example in reader.read(self.files, split):
            if "example" not in record:
                record["example"] = _shortened(marked_text(reader.tokenizer, example))
            yield example
        if not reader.counts["rows"]:
            part = f" within dataset.split={split}" if "[" in split else ""
            raise StepError(f"the dataset is empty: no rows in {names}{part}; add examples")
        if reader.counts["rows_masked"] == reader.counts["rows"]:
            raise StepError("every row is marked as not to be trained on; check the weights")
        if "example" not in record:
            raise StepError(
                f"no row has an answer within tokenizer.max_seq_len={reader.max_length}; "
                "raise it, or add answers"
            )
        record["held_out_split_examples"] = 0
        for example in reader.read(self.held_out_files, "all"):
            record["held_out_split_examples"] += 1
            yield example

    @property
    def _skips_unanswered(self) -> bool:
        # Nobody can mend a row of someone else's Hub dataset, and Alpaca itself has empty answers.
        wanted = self.settings.skip_unanswered
        return "repository" in download_record(self.dataset) if wanted is None else wanted

    def _files_of(self, split: str) -> dict[str, Path]:
        paths: Iterable[Path] = find_data_files(self.dataset, self.settings, split)
        return {os.path.relpath(path, self.dataset): path for path in paths}


def report(record: dict[str, Any]) -> str:
    lines = [
        "Rows: {rows:,} read, {rows_dropped:,} dropped, "
        "{rows_truncated:,} truncated to {max_length:,} tokens",
        *(note.format(record[count]) for count, note in _NOTES.items() if record.get(count)),
        "Examples: {examples:,}, with {tokens:,} tokens, of which {target_tokens:,} are trained on",
        "The first example, with the trained part between « and »:",
    ]
    # The bar keeps a line of the data from passing for a line of ours.
    example = [f"  | {line}" for line in record["example"].splitlines()]
    used, unused = (", ".join(record["columns"][which]) for which in ("used", "unused"))
    columns = f"Columns: {used}" + (f" (not used: {unused})" if unused else "")
    return "\n".join([columns, *(line.format_map(record) for line in lines), *example])


def tokenizer_files(model: Path) -> list[Path]:
    return [
        path
        for path in sorted([*model.glob("*"), *model.glob("*chat_templates/*")])
        if path.is_file() and path.name[0] != "." and not path.name.endswith(WEIGHT_ENDINGS)
    ]


def digests(paths: Iterable[Path]) -> list[tuple[str, str]]:
    return [(path.name, _digest(path)) for path in paths]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
