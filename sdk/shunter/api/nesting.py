"""The API server stores objects nested deeper than Python can read. One must not stop the rest."""

import json
import re

from shunter.api.errors import InvalidInput
from shunter.api.model import Manifest

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_DEPTH_KEPT = 2 * MAX_DEPTH  # so that what was cut is still refused
_SAFE_BRACKETS = 800  # Python's recursion limit is 1,000
_TEXT_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


def read_answer(content: bytes) -> Manifest:
    try:
        answer: Manifest = json.loads(content)
    except RecursionError:
        answer = json.loads(_without_depths(content))
    return answer


def shallow(content: bytes) -> bytes:
    """JSON that any reader can parse. What is cut off lay too deep to be accepted anyway."""
    is_safe = content.count(b"{") + content.count(b"[") < _SAFE_BRACKETS
    return content if is_safe else _without_depths(content)


def check_depth(value: object, field: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    raise InvalidInput(field, f"{TOO_DEEP}; remove that part")


def _without_depths(content: bytes) -> bytes:
    kept, depth, start = [], 0, 0
    for token in _TEXT_OR_BRACKET.finditer(content):
        opens, closes = token.groups()
        depth += bool(opens)
        if opens and depth == _DEPTH_KEPT:
            kept.append(content[start : token.end()])
        elif closes and depth == _DEPTH_KEPT:
            start = token.start()
        depth -= bool(closes)
    return b"".join([*kept, content[start:]])
