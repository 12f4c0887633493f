"""Reads the rows of a JSON, JSON Lines or Parquet file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from shunter_steps.step import StepError

SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet"}
MAX_DOCUMENT_BYTES = 512 * 2**20  # a JSON array is read whole; JSON Lines and Parquet stream
MAX_LINE_LENGTH = 16 * 2**20


@dataclass(frozen=True)
class Row:
    place: str
    """How a message names it: `data.jsonl line 3`."""
    value: Any


def read_rows(path: Path, name: str) -> Iterator[Row]:
    match SUFFIXES.get(path.suffix.lower()):
        case "parquet":
            yield from _parquet_rows(path, name)
        case "json":
            try:
                with path.open(encoding="utf-8-sig") as file:
                    if _is_json_lines(file):
                        yield from _json_lines(file, name)
                    else:
                        yield from _json_document(path, file, name)
            except UnicodeDecodeError:
                raise StepError(f"{name} is not UTF-8 text; save it as UTF-8") from None
        case _:
            raise StepError(f"{name} is not a .json, .jsonl or .parquet file; convert it")


def _is_json_lines(file: TextIO) -> bool:
    """By content, since either layout is saved under either ending."""
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE_LENGTH), ""))
    filled = filter(None, lines)
    first, second = next(filled, ""), next(filled, "")
    file.seek(0)
    return not first or (first[0] == "{" and second[:1] == "{")


def _json_lines(file: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise StepError(f"{name} line {number} is over {MAX_LINE_LENGTH // 2**20} MiB long")
        if line.strip():
            yield Row(f"{name} line {number}", _decode(line.rstrip(), name, number))


def _json_document(path: Path, file: TextIO, name: str) -> Iterator[Row]:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        limit = MAX_DOCUMENT_BYTES // 2**20
        raise StepError(f"{name} is one JSON value of over {limit} MiB; save it as JSON Lines")
    document = _decode(file.read(), name, 1)
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        # {"data": [...]} wraps the rows, while {"messages": [...]} or {"tags": [...]} is one.
        is_row = {"messages", "output"} & {key.strip().lower() for key in document}
        wraps = len(lists) == 1 and not is_row and any(map(_could_be_row, lists[0][:1]))
        document = lists[0] if wraps else [document]
    if not isinstance(document, list):
        raise StepError(f"{name} must hold a list of rows")
    for number, value in enumerate(document, 1):
        yield Row(f"{name} row {number}", value)


def _could_be_row(item: Any) -> bool:
    return isinstance(item, dict) and "role" not in map(str.lower, item)


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        # An answer of 1.50 stays as it was written.
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise StepError(
            f"{name} line {line} is not valid JSON ({error.msg}, column {error.colno}); correct it"
        ) from None
    except RecursionError:
        raise StepError(f"{name} line {first_line} is nested too deeply to read") from None


def _parquet_rows(path: Path, name: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        values = (value for batch in batches for value in batch.to_pylist())
        for number, value in enumerate(values, 1):
            yield Row(f"{name} row {number}", value)
    except pyarrow.ArrowException as error:
        raise StepError(f"{name} is not a readable Parquet file: {error}") from None
