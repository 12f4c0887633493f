"""Compares generated answers with the data's: as text, by the final number, and as tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_OBJECT_START = re.compile(r'\{\s*"')
_Call = tuple[str, object]


def match_rates(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """The rates over (expected, generated) answers. Each counts only the answers it applies to."""
    results: dict[str, list[bool]] = {}
    for expected, generated in pairs:
        for name, is_right in _matches(after_reasoning(expected), after_reasoning(generated)):
            results.setdefault(name, []).append(is_right)
    return {name: sum(each) / len(each) for name, each in results.items()}


def _matches(expected: str, generated: str) -> Iterator[tuple[str, bool]]:
    yield "exact_match", expected.split() == generated.split()
    if calls := tool_calls(expected):
        made = tool_calls(generated)
        yield "well_formed_calls", bool(made)
        yield "right_calls", made == calls
    elif (number := final_number(expected)) is not None:
        yield "final_number_match", final_number(generated) == number


def after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]


def final_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def tool_calls(text: str) -> list[_Call]:
    """The JSON objects with a tool's name and arguments, in any wrapping."""
    calls: list[_Call] = []
    position = 0
    while start := _OBJECT_START.search(text, position):
        position = start.start() + 1
        with suppress(ValueError, RecursionError):
            found, position = json.JSONDecoder().raw_decode(text, start.start())
            arguments = found.get("arguments", found.get("parameters"))
            if isinstance(found.get("name"), str) and isinstance(arguments, dict):
                calls.append((found["name"], arguments))
    return calls
