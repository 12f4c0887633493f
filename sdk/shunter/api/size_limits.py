"""Size limits for a TrainJob, a runtime and their plan. One operator serves every namespace."""

from collections.abc import Iterable
from dataclasses import dataclass

from shunter.api.errors import InvalidInput


@dataclass(frozen=True)
class SizeLimit:
    values: int
    """Every mapping, list and scalar is one."""
    mebibytes: int
    """Of keys and strings."""

    def exceeded_by(self, parts: Iterable[tuple[object, int]]) -> str | None:
        """The limit that the (object, number of copies) pairs pass. Counting stops there."""
        values = characters = 0
        for part, copies in parts:
            pending = [part]
            while pending:
                value = pending.pop()
                values += copies
                if isinstance(value, dict):
                    characters += copies * sum(len(str(key)) for key in value)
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
    """Call it before validation, whose models take many times the memory."""
    if isinstance(body, dict) and (limit := SPEC_LIMIT.exceeded_by([(body.get("spec"), 1)])):
        fix = "move long lists and scripts into a ConfigMap, and use envFrom or a volume"
        raise InvalidInput("spec", f"holds more than {limit}; {fix}")


def check_plan_size(parts: Iterable[tuple[object, int]]) -> None:
    """Call it before the copies are made."""
    if limit := PLAN_LIMIT.exceeded_by(parts):
        problem = f"with its patches and replicas, the job's Jobs would hold more than {limit}"
        fix = "use parallelism instead of replicas, or move long lists into a ConfigMap"
        raise InvalidInput("replicatedJobs", f"{problem}; {fix}")
