"""Reads the rows of a data file, whatever its format, without holding the file in memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shunter.training.settings import Settings, Source
from shunter_steps.core.step import StepError
from shunter_steps.data.json_rows import json_rows
from shunter_steps.data.table_rows import table_rows
from shunter_steps.data.text_files import COMPRESSIONS, Row, as_text, lines_of
from shunter_steps.data.typed_rows import typed_rows

FORMATS = "JSON, JSON Lines, CSV, TSV, Parquet, Arrow or text"
_SUFFIXES: dict[str, Source] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}


def format_of(path: Path) -> Source | None:
    packed = path.suffix.lower() in COMPRESSIONS
    found = _SUFFIXES.get((path.with_suffix("") if packed else path).suffix.lower())
    return None if packed and found in ("parquet", "arrow") else found


def read_rows(path: Path, name: str, settings: Settings) -> Iterator[Row]:
    if not (form := settings.source or format_of(path)):
        fix = "convert it, or name its format with dataset.source"
        raise StepError(f"{name} is not {FORMATS} by its ending; {fix}")
    with path.open("rb") as stream:
        yield from rows_of(stream, name, form, settings)


def rows_of(
    stream: BinaryIO, name: str, form: str, settings: Settings, column: str | None = None
) -> Iterator[Row]:
    """If only one `column` is needed, the others may be missing."""
    if form in ("parquet", "arrow"):
        return typed_rows(stream, name, form, column)
    return text_rows(stream, name, form, settings)


def text_rows(stream: BinaryIO, name: str, form: str, settings: Settings) -> Iterator[Row]:
    with as_text(stream, name) as file:
        if form == "json":
            yield from json_rows(file, name)
        elif form == "csv":
            yield from table_rows(file, name, settings.column_map.values())
        else:
            for number, line in enumerate(lines_of(file, name), 1):
                yield Row(f"{name} line {number}", {"text": line.removesuffix("\n")})
