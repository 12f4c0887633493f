"""CSV and TSV. `datasets` would make 7 of 007, and shift or cut a row that has a cell too many."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from shunter_steps.core.step import StepError
from shunter_steps.data.columns import is_known_column, normal
from shunter_steps.data.text_files import MAX_LINE_LENGTH, Row, lines_of

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20
_QUOTING = "put quotes around a cell that has any, and double those inside it"


def table_rows(file: TextIO, name: str, mapped: Collection[str]) -> Iterator[Row]:
    """`mapped` holds the names in dataset.column_map."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    skipped, separator = _find_header(file, name, {normal(column) for column in mapped})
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
            raise StepError(
                f"{place} has a stray quote, or is too long ({error}); {_QUOTING}"
            ) from None
        if cells is None:
            return
        if separator == "\t" and header and any(_holds_rows(cell, len(header)) for cell in cells):
            raise StepError(f"{place} has a quote that takes in the rows after it; {_QUOTING}")
        if header is None:
            header = _checked_header(cells, place)
        elif any(map(str.strip, cells)) and cells != header:
            yield Row(place, _named(cells, header, place, separator))


def _find_header(file: TextIO, name: str, mapped: set[str]) -> tuple[int, str]:
    """The number of lines above it, and its separator."""
    lines, candidates = list(islice(lines_of(file, name), _TITLE_LINES)), []
    for separator in _SEPARATORS:
        reader, above = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        with suppress(csv.Error):
            for cells in reader:
                known = sum(is_known_column(cell) or normal(cell) in mapped for cell in cells)
                candidates.append((min(known, 2), sum(map(bool, cells)), above, separator))
                above = reader.line_num
    candidates.sort(key=lambda entry: entry[2])
    # A title may name one column, but hardly two.
    for wanted in (2, 1):
        if found := [entry for entry in candidates if entry[0] == wanted]:
            break
    else:
        found = [entry for entry in candidates if entry[1] > 1] or [e for e in candidates if e[1]]
    first = [entry for entry in found if entry[2] == found[0][2]]
    return max(first, key=lambda entry: entry[1])[2:] if first else (0, ",")


def _holds_rows(cell: str, width: int) -> bool:
    """Many TSV files quote nothing, and there two stray quotes would join all that lies between."""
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
    names = [normal(cell) for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise StepError(f"{place} names a column twice: {', '.join(names[:20])}; keep one of each")
    return cells


def _named(cells: list[str], header: list[str], place: str, separator: str) -> dict[str, str]:
    # pandas writes its index in front, under no name. Behind the last name, nothing belongs.
    width = max((n for n, column in enumerate(header, 1) if column.strip()), default=0)
    if any(map(str.strip, cells[width:])):
        fix = f"put quotes around a cell that holds {separator!r}"
        raise StepError(f"{place} has {len(cells)} cells, but the header has {width}; {fix}")
    padded = [*cells, *[""] * (len(header) - len(cells))]
    return {column: cell for column, cell in zip(header, padded, strict=False) if column.strip()}
