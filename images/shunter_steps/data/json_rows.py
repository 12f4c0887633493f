"""JSON and JSON Lines. `datasets` would guess types, and turn "1.50" or a date into other text."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from shunter_steps.core.step import StepError
from shunter_steps.data.columns import is_known_column
from shunter_steps.data.text_files import MAX_LINE_LENGTH, Row, lines_of

MAX_OBJECT_LENGTH = 128 * 2**20  # one object around all rows is read whole; the rest streams
_CHUNK = 2**20
_SPACE = re.compile(r"\s*")


class _Number(str):
    """A JSON number as it was written, since an answer of 1.50 must not become 1.5."""


DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None)


def with_numbers(value: Any) -> Any:
    """Turn the numbers in what `DECODER` gave into numbers, as a tool's arguments need."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, _Number) else value


def json_rows(file: TextIO, name: str) -> Iterator[Row]:
    """By content, since each layout is saved under either ending."""
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE_LENGTH), ""))
    filled = filter(None, lines)
    first, second = next(filled, ""), next(filled, "")
    file.seek(0)
    if first[:1] == "[":
        values = _Array(file, name).values()
    elif first[:1] == "{" and (second[:1] != "{" or first[-1] == "["):
        values = _rows_in_object(file, name)
    else:
        for number, line in enumerate(lines_of(file, name), 1):
            if line.strip():
                yield Row(f"{name} line {number}", _decode(line.strip(), name, number))
        return
    yield from (Row(f"{name} row {number}", value) for number, value in enumerate(values, 1))


def _rows_in_object(file: TextIO, name: str) -> Iterator[Any]:
    if len(text := file.read(MAX_OBJECT_LENGTH + 1)) > MAX_OBJECT_LENGTH:
        limit = MAX_OBJECT_LENGTH // 2**20
        raise StepError(f"{name} is one JSON object of over {limit} MiB; save it as JSON Lines")
    document = _decode(text, name, 1)
    # {"data": [...]} wraps the rows, while {"messages": [...]} or {"output": ...} is one.
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and any(map(_could_be_row, value[:1]))
    ]
    is_row = any(is_known_column(key) and key not in lists for key in document)
    if len(lists) > 1 and not is_row:
        raise StepError(f"{name} has rows under {', '.join(lists[:20])}; save each in its own file")
    return iter(document[lists[0]] if lists and not is_row else [document])


def _could_be_row(item: Any) -> bool:
    return isinstance(item, dict) and not {"role", "from"} & set(map(str.lower, item))


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise _invalid(
            name, first_line + error.lineno - 1, f"{error.msg}, column {error.colno}"
        ) from None
    except RecursionError:
        raise StepError(f"{name} line {first_line} is nested too deeply to read") from None


def _invalid(name: str, line: int, fault: str) -> StepError:
    return StepError(f"{name} line {line} is not valid JSON ({fault}); correct it")


class _Array:
    """Reads `[a, b, ...]` with only a window of it in memory."""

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
            raise _invalid(self._name, self._line(self._position), "there is more after the list")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._position = DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                line = self._line(self._position)
                raise StepError(f"{self._name} line {line} is nested too deeply to read") from None
            except json.JSONDecodeError as error:
                fault = _invalid(self._name, self._line(error.pos), error.msg)
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._position > MAX_LINE_LENGTH:
                    place = f"{self._name} line {self._line(self._position)}"
                    limit = MAX_LINE_LENGTH // 2**20
                    raise StepError(f"{place} starts a row of over {limit} MiB; split it") from None
                if not cut_off or not self._read_on():
                    raise fault from None
            else:
                return value

    def _expect(self, characters: str) -> str:
        if not (found := self._peek()) or found not in characters:
            fault = f"Expecting {' or '.join(map(repr, characters))}"
            raise _invalid(self._name, self._line(self._position), fault)
        self._position += 1
        return found

    def _peek(self) -> str:
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._position = space.end()
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def _read_on(self) -> bool:
        self._lines_before += self._text.count("\n", 0, self._position)
        rest = self._text[self._position :]
        more = self._file.read(max(_CHUNK, len(rest)))
        self._text, self._position = rest + more, 0
        return bool(more)

    def _line(self, position: int) -> int:
        return self._lines_before + self._text.count("\n", 0, position) + 1
