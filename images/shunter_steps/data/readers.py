"""Streams the rows of a JSON, JSON Lines, CSV, TSV, Parquet, Arrow or text file.

Cells stay text as written. `datasets` would guess types, and turn 007 into 7 or 1.50 into 1.5.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TextIO

from shunter.training.settings import Settings, Source
from shunter_steps.core.step import StepError
from shunter_steps.data.columns import is_known_column, normalize_name

MAX_LINE_LENGTH = 16 * 2**20
COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": partial(gzip.open, mode="rt"),
    ".bz2": partial(bz2.open, mode="rt"),
    ".xz": partial(lzma.open, mode="rt"),
}
FORMATS = "JSON, JSON Lines, CSV, TSV, Parquet, Arrow or text"
_SUFFIXES: dict[str, Source] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}
_MAX_OBJECT_LENGTH = 128 * 2**20  # only an object that wraps all rows is read into memory whole
_CHUNK = 2**20
_NOT_SPACE = re.compile(r"\S")
_SEPARATORS = ",\t;|"
_TITLE_LINES = 20
_QUOTING = "quote each cell that contains quotes, and double the inner ones"
_BATCH_ROWS = 64


@dataclass(frozen=True)
class Row:
    """One row of a data file."""

    place: str
    """Its location for error messages, such as `data.jsonl line 3`."""
    value: Any


@contextmanager
def as_text(stream: BinaryIO, name: str) -> Iterator[TextIO]:
    unpack = COMPRESSIONS.get(PurePath(name).suffix.lower(), io.TextIOWrapper)
    try:
        with unpack(stream, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise StepError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise StepError(f"{name} cannot be decompressed ({error}); replace the file") from None


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise StepError(f"{name} line {number} is over {MAX_LINE_LENGTH // 2**20} MiB long")
        if "\0" in line:  # UTF-16 without a byte order mark is valid UTF-8
            raise StepError(f"{name} is not UTF-8 text; save it as UTF-8")
        yield line.removeprefix("\ufeff")  # concatenated files keep one mark each


def format_of(path: Path) -> Source | None:
    """Return the format that a file's extension stands for."""
    compressed = path.suffix.lower() in COMPRESSIONS
    found = _SUFFIXES.get((path.with_suffix("") if compressed else path).suffix.lower())
    return None if compressed and found in ("parquet", "arrow") else found


def read_rows(path: Path, name: str, settings: Settings) -> Iterator[Row]:
    if not (form := settings.source or format_of(path)):
        fix = "convert it, or name its format with dataset.source"
        raise StepError(f"{name} is not {FORMATS} by its extension; {fix}")
    with path.open("rb") as stream:
        yield from rows_of(stream, name, form, settings)


def rows_of(
    stream: BinaryIO, name: str, form: str, settings: Settings, column: str | None = None
) -> Iterator[Row]:
    """Yield the rows of an open file. With `column`, a Parquet file's others are not read."""
    if form in ("parquet", "arrow"):
        yield from _numbered(_arrow_rows(stream, name, form, column), name)
        return
    with as_text(stream, name) as file:
        if form == "json":
            yield from _json_rows(file, name)
        elif form == "csv":
            yield from _csv_rows(file, name, set(map(normalize_name, settings.column_map.values())))
        else:
            for number, line in enumerate(lines_of(file, name), 1):
                yield Row(f"{name} line {number}", {"text": line.removesuffix("\n")})


def _numbered(values: Iterable[Any], name: str) -> Iterator[Row]:
    return (Row(f"{name} row {number}", value) for number, value in enumerate(values, 1))


class _Number(str):
    """A JSON number, kept as written so that an answer of 1.50 does not become 1.5."""


DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None)


def with_numbers(value: Any) -> Any:
    """Convert the numbers that `DECODER` kept as text, for values such as a tool's arguments."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, _Number) else value


def _json_rows(file: TextIO, name: str) -> Iterator[Row]:
    """Read an array, an object or JSON Lines. The content decides, as extensions are unreliable."""
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE_LENGTH), ""))
    filled = filter(None, lines)
    first, second = next(filled, ""), next(filled, "")
    file.seek(0)
    if first[:1] == "[":
        yield from _numbered(_ArrayReader(file, name).values(), name)
    elif first[:1] == "{" and (second[:1] != "{" or first[-1] == "["):
        yield from _numbered(_rows_in_object(file, name), name)
    else:
        for number, line in enumerate(lines_of(file, name), 1):
            if line.strip():
                yield Row(f"{name} line {number}", _decode(line.strip(), name, number))


def _rows_in_object(file: TextIO, name: str) -> Any:
    if len(text := file.read(_MAX_OBJECT_LENGTH + 1)) > _MAX_OBJECT_LENGTH:
        limit = _MAX_OBJECT_LENGTH // 2**20
        raise StepError(f"{name} is one JSON object of over {limit} MiB; save it as JSON Lines")
    document = _decode(text, name, 1)
    # {"data": [...]} wraps the rows, while {"messages": [...]} or {"output": ...} is a row.
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and any(map(_could_be_row, value[:1]))
    ]
    is_row = any(is_known_column(key) and key not in lists for key in document)
    if len(lists) > 1 and not is_row:
        raise StepError(f"{name} has rows under {', '.join(lists[:20])}; save each in its own file")
    return document[lists[0]] if lists and not is_row else [document]


def _could_be_row(item: Any) -> bool:
    return isinstance(item, dict) and not {"role", "from"} & set(map(str.lower, item))


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg}, column {error.colno}"
        raise _invalid(f"{name} line {first_line + error.lineno - 1}", problem) from None
    except RecursionError:
        raise StepError(f"{name} line {first_line} is nested too deeply to read") from None


def _invalid(place: str, problem: str) -> StepError:
    return StepError(f"{place} is not valid JSON ({problem}); correct it")


class _ArrayReader:
    """Streams the items of a JSON array.

    ijson would respell 1e3, reject pandas' NaN, turn a lone surrogate into "?" and name no line.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._position, self._lines_before = "", 0, 0

    def values(self) -> Iterator[Any]:
        self._expect("[")
        if self._peek() == "]":
            self._expect("]")
        else:
            yield self._value()
            while self._expect(",]") == ",":
                yield self._value()
        if self._peek():
            raise _invalid(self._place(self._position), "there is more after the list")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._position = DECODER.raw_decode(self._text, self._position)
                return value
            except RecursionError:
                place = self._place(self._position)
                raise StepError(f"{place} is nested too deeply to read") from None
            except json.JSONDecodeError as error:
                invalid = _invalid(self._place(error.pos), error.msg)
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._position > MAX_LINE_LENGTH:
                    place, limit = self._place(self._position), MAX_LINE_LENGTH // 2**20
                    raise StepError(f"{place} starts a row of over {limit} MiB; split it") from None
                if not cut_off or not self._read_more():
                    raise invalid from None

    def _expect(self, characters: str) -> str:
        if not (found := self._peek()) or found not in characters:
            expected = " or ".join(map(repr, characters))
            raise _invalid(self._place(self._position), f"Expecting {expected}")
        self._position += 1
        return found

    def _peek(self) -> str:
        """Skip white space, and return the next character."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _read_more(self) -> bool:
        self._lines_before += self._text.count("\n", 0, self._position)
        rest = self._text[self._position :]
        more = self._file.read(max(_CHUNK, len(rest)))
        self._text, self._position = rest + more, 0
        return bool(more)

    def _place(self, position: int) -> str:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return f"{self._name} line {line}"


def _csv_rows(file: TextIO, name: str, mapped: set[str]) -> Iterator[Row]:
    """Read CSV or TSV. `mapped` holds the column names of dataset.column_map."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    skipped, separator = _find_header(file, name, mapped)
    file.seek(0)
    lines = islice(lines_of(file, name), skipped, None)
    first = next(lines, "")
    spaced = f"{separator} " in first
    reader = csv.reader(
        chain([first], lines), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    header: list[str] | None = None
    while True:
        place = f"{name} line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"has a stray quote, or is too long ({error})"
            raise StepError(f"{place} {problem}; {_QUOTING}") from None
        if cells is None:
            return
        if separator == "\t" and header and any(_holds_rows(cell, len(header)) for cell in cells):
            raise StepError(f"{place} has a quote that encloses the following rows; {_QUOTING}")
        if header is None:
            header = _checked_header(cells, place)
        elif any(map(str.strip, cells)) and not _repeats_header(cells, header):
            yield Row(place, _named(cells, header, place, separator))


def _find_header(file: TextIO, name: str, mapped: set[str]) -> tuple[int, str]:
    """Return the number of lines above the header, and the separator."""
    lines, candidates = list(islice(lines_of(file, name), _TITLE_LINES)), []
    for separator in _SEPARATORS:
        reader, above = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        with suppress(csv.Error):
            for cells in reader:
                known = sum(
                    is_known_column(cell) or normalize_name(cell) in mapped for cell in cells
                )
                candidates.append((min(known, 2), sum(map(bool, cells)), above, separator))
                above = reader.line_num
    candidates.sort(key=lambda entry: entry[2])
    # A title line may contain one column name, but hardly two.
    for wanted in (2, 1):
        if found := [entry for entry in candidates if entry[0] == wanted]:
            break
    else:
        found = [entry for entry in candidates if entry[1] > 1] or [e for e in candidates if e[1]]
    first = [entry for entry in found if entry[2] == found[0][2]]
    return max(first, key=lambda entry: entry[1])[2:] if first else (0, ",")


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Concatenated exports repeat the header, and Excel starts each of them with a BOM."""
    has_same_rest = len(cells) == len(header) and cells[1:] == header[1:]
    return has_same_rest and cells[0].strip('\ufeff"') == header[0].strip('"')


def _holds_rows(cell: str, width: int) -> bool:
    """True if a cell contains whole rows, as when an unquoted TSV file has two stray quotes."""
    *lines, last = cell.split("\n")
    whole = [line.count("\t") == width - 1 for line in lines[1:]]
    return (
        width > 1
        and bool(lines)
        and all(whole)
        and (lines[0] + last).count("\t") == width - 1
        and not last.startswith("\t")
    )


def _checked_header(cells: list[str], place: str) -> list[str]:
    names = [normalize_name(cell) for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise StepError(f"{place} names a column twice: {', '.join(names[:20])}; keep one of each")
    return cells


def _named(cells: list[str], header: list[str], place: str, separator: str) -> dict[str, str]:
    # pandas writes its index as an unnamed first column. Cells after the last name are an error.
    width = max((n for n, column in enumerate(header, 1) if column.strip()), default=0)
    if any(map(str.strip, cells[width:])):
        fix = f"put quotes around a cell that holds {separator!r}"
        raise StepError(f"{place} has {len(cells)} cells, but the header has {width}; {fix}")
    padded = [*cells, *[""] * (len(header) - len(cells))]
    return {column: cell for column, cell in zip(header, padded, strict=False) if column.strip()}


def _arrow_rows(stream: BinaryIO, name: str, form: str, column: str | None) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        batches: Any
        if form == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
            wanted = [own for own in table.schema_arrow.names if normalize_name(own) == column]
            batches = table.iter_batches(_BATCH_ROWS, columns=wanted or None, use_threads=False)
        else:
            stream.seek(8 if stream.read(6) == b"ARROW1" else 0)  # skip the file format's magic
            batches = pyarrow.ipc.open_stream(stream)
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    yield {key: _without_padding(cell) for key, cell in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise StepError(f"{name} is not a readable {form.title()} file: {error}") from None


def _without_padding(value: Any) -> Any:
    """Drop null fields, since Arrow pads each struct with the fields of all the others."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value
