"""Reads the rows of a data file, whatever its format, without holding the file in memory."""

import glob
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shunter.api.settings import Settings, Source
from shunter_steps.prepare.json_rows import json_rows
from shunter_steps.prepare.table_rows import table_rows
from shunter_steps.prepare.text_files import COMPRESSIONS, Row, as_text, lines_of
from shunter_steps.step import StepError

FORMATS = "JSON, JSON Lines, CSV, TSV, Parquet, Arrow or text"
_SUFFIXES: dict[str, Source] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}
_BATCH_ROWS = 64


def format_of(path: Path) -> Source | None:
    packed = path.suffix.lower() in COMPRESSIONS
    found = _SUFFIXES.get((path.with_suffix("") if packed else path).suffix.lower())
    return None if packed and found in ("parquet", "arrow") else found


def read_rows(path: Path, name: str, settings: Settings) -> Iterator[Row]:
    match settings.source or format_of(path):
        case "parquet" | "arrow" as builder:
            yield from _typed_rows(path, name, builder)
        case "json" | "csv" | "text" as form:
            with path.open("rb") as stream:
                yield from text_rows(stream, name, form, settings)
        case _:
            fix = "convert it, or name its format with dataset.source"
            raise StepError(f"{name} is not {FORMATS} by its ending; {fix}")


def text_rows(stream: BinaryIO, name: str, form: str, settings: Settings) -> Iterator[Row]:
    with as_text(stream, name) as file:
        if form == "json":
            yield from json_rows(file, name)
        elif form == "csv":
            yield from table_rows(file, name, settings.column_map.values())
        else:
            for number, line in enumerate(lines_of(file, name), 1):
                yield Row(f"{name} line {number}", {"text": line.removesuffix("\n")})


def _typed_rows(path: Path, name: str, builder: str) -> Iterator[Row]:
    import datasets  # takes a second
    import pyarrow

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or each load is reported to the Hub
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    options = {"batch_size": _BATCH_ROWS} if builder == "parquet" else {}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            rows = datasets.load_dataset(
                builder,
                data_files=glob.escape(str(path.absolute())),
                split="train",
                streaming=True,
                cache_dir=scratch,
                **options,
            )
            tables = rows.with_format("arrow").iter(_BATCH_ROWS)
            values = (value for table in tables for value in table.to_pylist())
            for number, value in enumerate(values, 1):
                yield Row(f"{name} row {number}", value)
    except (pyarrow.ArrowException, OSError) as error:
        raise StepError(f"{name} is not a readable {builder.title()} file: {error}") from None
