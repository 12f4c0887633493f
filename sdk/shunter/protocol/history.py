"""A job's history for its charts and timeline. Its size is bounded, however long the job runs."""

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
from shunter.protocol.evaluation import Evaluation, Samples

FORMAT_VERSION = 1
MAX_SERIES, MAX_POINTS, MAX_MARKS = 304, 400, 200
HISTORY_KEY = "history"

Point = tuple[float, float]
Name = Annotated[str, Field(min_length=1, max_length=80)]
Text = Annotated[str, Field(max_length=300)]
# The `activity` that a successful initializer or `prepare` reports. These are wire values, which
# released images send: never reword them.
FROM_CACHE, AFRESH = "taking its work from the cache", "doing its work afresh"
_FIRST_SPANS, _LAST_SPANS, _RESTARTS, _LONGEST_CAUSE = 8, 40, 20, 200


def history_name(job_name: str) -> str:
    """Return the name of the ConfigMap that holds the history, as JSON under HISTORY_KEY."""
    return f"{job_name}-history"


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Series(_Part):
    """One metric's values, by training step or by time."""

    axis: Literal["step", "time"] = "step"
    """Times are Unix timestamps."""
    points: list[Point] = Field([], max_length=MAX_POINTS)


class Mark(_Part):
    """A checkpoint or a restart, to be marked on the charts."""

    kind: Literal["checkpoint", "restart"]
    time: float
    step: int | None = None
    text: Text = ""


class Span(_Part):
    """One run of one of the job's steps, for the timeline."""

    step: Name
    attempt: int = 0
    started: float
    ended: float | None = None
    outcome: Literal["running", "succeeded", "failed", "stopped"] = "running"
    cached: bool | None = None
    """Whether its result came from the cache. None if the step did not report that."""


class History(_Part):
    """A job's metrics, checkpoints, restarts and timeline."""

    format_version: int = FORMAT_VERSION
    series: dict[Name, Series] = Field({}, max_length=MAX_SERIES)
    """`loss`, `held_out_loss`, `lr`, `grad_norm` and `tokens_per_second` by step; `node-0/cpu` in
    cores, `node-0/memory` in bytes, `node-0/accelerator` in percent and `node-0/accelerator_memory`
    in bytes, by time; and whatever else the job reports."""
    marks: list[Mark] = Field([], max_length=MAX_MARKS)
    spans: list[Span] = Field([], max_length=MAX_MARKS)
    evaluation: Evaluation | None = None
    samples: Samples | None = None
    reported: float = 0.0
    """When the newest report of progress arrived. Replicas may store theirs out of order."""


class _Versioned(_Part):
    format_version: int


def read_history(stored: object) -> History:
    if parse(_Versioned, stored, "the job's history").format_version > FORMAT_VERSION:
        raise InvalidInput("the job's history", "was written by a newer Shunter; upgrade this one")
    return parse(History, stored, "the job's history")


def history_in(config_map: Manifest | None, job_uid: str) -> History:
    """Return the history in a ConfigMap. An earlier job's ConfigMap gives an empty one."""
    owners = config_map["metadata"].get("ownerReferences", []) if config_map else []
    if not config_map or all(owner["uid"] != job_uid for owner in owners):
        return History()
    try:
        stored = json.loads(config_map.get("data", {}).get(HISTORY_KEY, ""))
    except (ValueError, RecursionError):
        return History()  # edited by hand; the next report replaces it
    return read_history(stored)


def downsample(points: Sequence[Point], limit: int = MAX_POINTS) -> list[Point]:
    """Downsample points. Keep both ends and each bucket's extremes, so that spikes survive."""
    if len(points) <= limit:
        return list(points)
    first, span, buckets = points[0][0], points[-1][0] - points[0][0], (limit - 2) // 2
    extremes: dict[int, tuple[int, int]] = {}
    for index, (x, y) in enumerate(points):
        bucket = max(0, min(int((x - first) / (span or 1) * buckets), buckets - 1))
        low, high = extremes.get(bucket, (index, index))
        extremes[bucket] = (
            index if y < points[low][1] else low,
            index if y > points[high][1] else high,
        )
    kept = {0, len(points) - 1, *(index for pair in extremes.values() for index in pair)}
    return [points[index] for index in sorted(kept)]


def with_step_times(
    before: TrainJobStatus, status: TrainJobStatus, activities: Mapping[str, str], now: datetime
) -> TrainJobStatus:
    """Return `status` with the step runs and restarts since `before` added to its timeline.

    `activities` holds each step's reported activity.
    """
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
            activity = activities.get(step.name) if outcome == "succeeded" else None
            cached = {FROM_CACHE: True, AFRESH: False}.get(activity or "")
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
    """Return the history with the status's timeline added. Older restarts are kept."""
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
