"""What is kept of a job for its charts and timeline. It is bounded, however long the job runs."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.status import (
    Outcome,
    Phase,
    RestartRecord,
    StepSpan,
    StepStatus,
    TrainJobStatus,
    timestamp,
)

FORMAT_VERSION = 1
MAX_SERIES, MAX_POINTS, MAX_MARKS = 304, 400, 200
HISTORY_KEY = "history"

Point = tuple[float, float]
Name = Annotated[str, Field(min_length=1, max_length=80)]
Text = Annotated[str, Field(max_length=300)]


def history_name(job_name: str) -> str:
    """Of the ConfigMap that holds it on a cluster, as JSON under HISTORY_KEY."""
    return f"{job_name}-history"


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Series(_Part):
    axis: Literal["step", "time"] = "step"
    """A time is in seconds since 1970."""
    points: list[Point] = Field([], max_length=MAX_POINTS)


class Mark(_Part):
    kind: Literal["checkpoint", "restart"]
    time: float
    step: int | None = None
    text: Text = ""


class Span(_Part):
    """One run of one of the job's steps."""

    step: Name
    attempt: int = 0
    started: float
    ended: float | None = None
    outcome: Literal["running", "succeeded", "failed", "stopped"] = "running"
    cached: bool | None = None
    """Whether the cache spared it its work. None if it did not say."""


class History(_Part):
    format_version: int = FORMAT_VERSION
    series: dict[Name, Series] = Field({}, max_length=MAX_SERIES)
    """`loss`, `held_out_loss`, `lr`, `grad_norm` and `tokens_per_second` by step; `node-0/cpu` in
    cores, `node-0/memory` in bytes, `node-0/accelerator` in percent and `node-0/accelerator_memory`
    in bytes, by time; and whatever else the job reports."""
    marks: list[Mark] = Field([], max_length=MAX_MARKS)
    spans: list[Span] = Field([], max_length=MAX_MARKS)
    reported: float = 0.0
    """When the newest report of progress arrived. Replicas may store theirs out of order."""


class _Versioned(_Part):
    format_version: int


def read_history(stored: object) -> History:
    if parse(_Versioned, stored, "the job's history").format_version > FORMAT_VERSION:
        raise InvalidInput("the job's history", "was written by a newer Shunter; upgrade this one")
    return parse(History, stored, "the job's history")


def history_in(config_map: Manifest | None, job_uid: str) -> History:
    """Empty unless the ConfigMap is this job's: an earlier namesake's may still be there."""
    owners = config_map["metadata"].get("ownerReferences", []) if config_map else []
    if not config_map or all(owner["uid"] != job_uid for owner in owners):
        return History()
    try:
        stored = json.loads(config_map.get("data", {}).get(HISTORY_KEY, ""))
    except (ValueError, RecursionError):
        return History()  # edited by hand; the next report replaces it
    return read_history(stored)


def thinned(points: Sequence[Point], most: int = MAX_POINTS) -> list[Point]:
    """The ends, and the lowest and highest of each stretch between, so that a spike stays."""
    if len(points) <= most:
        return list(points)
    first, span, stretches = points[0][0], points[-1][0] - points[0][0], (most - 2) // 2
    extremes: dict[int, tuple[int, int]] = {}
    for index, (x, y) in enumerate(points):
        stretch = max(0, min(int((x - first) / (span or 1) * stretches), stretches - 1))
        low, high = extremes.get(stretch, (index, index))
        extremes[stretch] = (
            index if y < points[low][1] else low,
            index if y > points[high][1] else high,
        )
    kept = {0, len(points) - 1, *(index for pair in extremes.values() for index in pair)}
    return [points[index] for index in sorted(kept)]


# The `activity` in the termination message of an initializer or `prepare` that has succeeded.
FROM_CACHE, AFRESH = "taking its work from the cache", "doing its work afresh"
_FIRST_SPANS, _LAST_SPANS, _RESTARTS, _LONGEST_CAUSE = 8, 40, 20, 200


def stamped(
    before: TrainJobStatus, status: TrainJobStatus, activities: Mapping[str, str], now: datetime
) -> TrainJobStatus:
    """`status`, with what has begun and ended since `before`. `activities` are by step."""
    time, spans = timestamp(now), list(before.spans or [])
    attempt, restarts = status.restarts or 0, before.restart_log
    if attempt > (before.restarts or 0):
        cause = (status.message or "")[:_LONGEST_CAUSE]
        record = RestartRecord(time=time, checkpoint=status.checkpoint, message=cause)
        restarts = [*(restarts or []), record][-_RESTARTS:]
    halted = bool(status.ending) or status.phase in (Phase.SUSPENDED, Phase.RESTARTING)
    earlier = {step.name: step for step in before.jobs_status or []}
    running = {span.step: index for index, span in enumerate(spans) if not span.ended}
    for step in status.jobs_status or []:
        was = earlier.get(step.name) or StepStatus(name=step.name)
        if step.name not in running:
            unseen = step.succeeded > was.succeeded or step.failed > was.failed
            if not unseen and (halted or step.failed or not step.active):
                continue
            running[step.name] = len(spans)
            spans.append(StepSpan(step=step.name, attempt=before.restarts or 0, started=time))
        if outcome := _outcome(step, halted):
            said = activities.get(step.name) if outcome == "succeeded" else None
            cached = {FROM_CACHE: True, AFRESH: False}.get(said or "")
            end = {"ended": time, "outcome": outcome, "cached": cached}
            spans[running[step.name]] = spans[running[step.name]].model_copy(update=end)
    del spans[_FIRST_SPANS:-_LAST_SPANS]
    time_left = status.time_left if status.is_training else None
    return status.model_copy(
        update={"spans": spans or None, "restart_log": restarts, "time_left": time_left}
    )


def _outcome(step: StepStatus, halted: bool) -> Outcome | None:
    if step.failed:
        return "failed"
    if step.succeeded and not step.active:
        return "succeeded"
    return "stopped" if halted else None


def with_timeline(history: History, status: TrainJobStatus) -> History:
    """The stored history keeps the restarts for which the status no longer has room."""
    restarts = [
        Mark(kind="restart", time=_seconds(r.time), step=r.checkpoint, text=r.message)
        for r in status.restart_log or []
    ]
    marks = [*(mark for mark in history.marks if mark not in restarts), *restarts]
    spans = [
        Span(
            step=span.step,
            attempt=span.attempt,
            started=_seconds(span.started),
            ended=_seconds(span.ended) if span.ended else None,
            outcome=span.outcome or "running",
            cached=span.cached,
        )
        for span in status.spans or []
    ]
    marks.sort(key=lambda mark: mark.time)
    return history.model_copy(update={"marks": marks[-MAX_MARKS:], "spans": spans})


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
