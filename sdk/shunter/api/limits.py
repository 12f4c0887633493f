"""Limits on the size and depth of TrainJobs, runtimes and plans, which protect the operator."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
# With these, the report on held-out data fits into the progress report that carries it.
MAX_ANSWERS, MAX_ANSWER_CHARACTERS = 5, 400
_SPEC_VALUES, _SPEC_MIB = 25_000, 3
_PLAN_VALUES, _PLAN_MIB = 200_000, 16
_DEPTH_KEPT = 2 * MAX_DEPTH  # so that `check_depth` still refuses a truncated object
_SAFE_BRACKETS = 800  # Python's recursion limit is 1,000
_TEXT_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


def _exceeded(parts: Iterable[tuple[object, int]], max_values: int, mebibytes: int) -> str | None:
    """Return the first limit that the (object, number of copies) pairs exceed, if any.

    Each mapping, list and scalar counts as one value. Keys and strings count as text.
    """
    values = characters = 0
    for part, copies in parts:
        pending = [part]
        while pending:
            value = pending.pop()
            values += copies
            if isinstance(value, dict):
                characters += copies * sum(map(len, map(str, value)))
                pending.extend(value.values())
            elif isinstance(value, list):
                pending.extend(value)
            elif isinstance(value, str):
                characters += copies * len(value)
            if values > max_values:
                return f"{max_values:,} values"
            if characters > mebibytes * 2**20:
                return f"{mebibytes} MiB of text"
    return None


def check_spec_size(spec: object) -> None:
    """Refuse an oversized spec. Call it before validation, which multiplies the memory."""
    if limit := _exceeded([(spec, 1)], _SPEC_VALUES, _SPEC_MIB):
        fix = "move long lists and scripts into a ConfigMap, and use envFrom or a volume"
        raise InvalidInput("spec", f"holds more than {limit}; {fix}")


def check_plan_size(parts: Sequence[tuple[object, int]]) -> None:
    """Refuse oversized (object, number of copies) pairs, before the copies are made."""
    # The length of the JSON bounds both counts, and takes far less time to find than they do.
    lengths = accumulate(len(json.dumps(part)) * copies for part, copies in parts)
    if all(length <= _PLAN_VALUES for length in lengths):
        return
    if limit := _exceeded(parts, _PLAN_VALUES, _PLAN_MIB):
        problem = f"with its patches and replicas, the job's Jobs would hold more than {limit}"
        fix = "use parallelism instead of replicas, or move long lists into a ConfigMap"
        raise InvalidInput("replicatedJobs", f"{problem}; {fix}")


def parse_response(content: bytes) -> Manifest:
    """Parse an API server's JSON response, even if an object in it is nested too deeply."""
    try:
        body: Manifest = json.loads(content)
    except RecursionError:
        body = json.loads(_truncate_nesting(content))
    return body


def truncate_deep_json(content: bytes) -> bytes:
    """Return JSON that Python can parse, by truncating objects that are nested too deeply."""
    is_safe = content.count(b"{") + content.count(b"[") < _SAFE_BRACKETS
    return content if is_safe else _truncate_nesting(content)


def check_depth(value: object, field: str) -> None:
    """Refuse a value that is nested more than MAX_DEPTH levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    raise InvalidInput(field, f"{TOO_DEEP}; remove that part")


def _truncate_nesting(content: bytes) -> bytes:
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
