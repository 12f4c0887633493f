"""Size limits for a TrainJob, a runtime and their plan, so that no job exhausts the operator."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from shunter.api.errors import InvalidInput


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
