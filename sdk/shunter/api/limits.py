"""Limits on the size and depth of TrainJobs, runtimes and plans, which protect the operator."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_DEPTH_KEPT = 2 * MAX_DEPTH  # so that `check_depth` still refuses a truncated object
_SAFE_BRACKETS = 800  # Python's recursion limit is 1,000
_TEXT_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


@dataclass(frozen=True)
class SizeLimit:
    """A limit on the number of values in a manifest, and on the length of its text."""

    values: int
    """Each mapping, list and scalar counts as one."""
    mebibytes: int
    """The total length of keys and strings."""

    def exceeded_by(self, parts: Iterable[tuple[object, int]]) -> str | None:
        """Return the first limit that the (object, number of copies) pairs exceed, if any."""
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
                if values > self.values:
                    return f"{self.values:,} values"
                if characters > self.mebibytes * 2**20:
                    return f"{self.mebibytes} MiB of text"
        return None


SPEC_LIMIT = SizeLimit(values=25_000, mebibytes=3)
PLAN_LIMIT = SizeLimit(values=200_000, mebibytes=16)


def check_spec_size(body: object) -> None:
    """Refuse an oversized spec. Call it before validation, which multiplies the memory."""
    if isinstance(body, dict) and (limit := SPEC_LIMIT.exceeded_by([(body.get("spec"), 1)])):
        fix = "move long lists and scripts into a ConfigMap, and use envFrom or a volume"
        raise InvalidInput("spec", f"holds more than {limit}; {fix}")


def check_plan_size(parts: Sequence[tuple[object, int]]) -> None:
    """Refuse oversized (object, number of copies) pairs, before the copies are made."""
    # The length of the JSON bounds both counts, and takes far less time to find than they do.
    lengths = accumulate(len(json.dumps(part)) * copies for part, copies in parts)
    if all(length <= PLAN_LIMIT.values for length in lengths):
        return
    if limit := PLAN_LIMIT.exceeded_by(parts):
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
