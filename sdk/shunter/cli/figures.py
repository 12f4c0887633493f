"""How the training is going, in a few short texts."""

import contextlib
import math
from collections.abc import Sequence

from shunter.api.errors import InvalidInput
from shunter.api.status import TrainJobStatus
from shunter.backends.base import Backend, BackendError, StoredJob
from shunter.protocol.history import History, Point

BAR_WIDTH, _CURVE_WIDTH = 20, 40
_LEVELS = "▁▂▃▄▅▆▇█"
_OURS = {"step", "steps", "loss", "held_out_loss", "lr", "grad_norm", "tokens_per_second"}
_MOST_OTHERS = 8


def plain_bar(done: int, total: int | None) -> str:
    filled = BAR_WIDTH * done // total if total else 0
    return f"[{'#' * min(filled, BAR_WIDTH):-<{BAR_WIDTH}}]"


def curve(points: Sequence[Point]) -> str:
    """A column is the mean of an equal stretch of steps, or the last one's if it has no point."""
    width, first, span = min(_CURVE_WIDTH, len(points)), points[0][0], points[-1][0] - points[0][0]
    columns: list[list[float]] = [[] for _ in range(width)]
    for x, y in points:
        columns[max(0, min(width - 1, int((x - first) / (span or 1) * width)))].append(y)
    means: list[float] = []
    for column in columns:
        means.append(sum(column) / len(column) if column else means[-1])
    low, height = min(means), max(means) - min(means) or 1
    return "".join(_LEVELS[round((mean - low) / height * (len(_LEVELS) - 1))] for mean in means)


def history_of(backend: Backend, job: StoredJob) -> History:
    """The rest is worth showing without it."""
    with contextlib.suppress(BackendError, InvalidInput):
        return backend.history(job)
    return History()


def progress_text(status: TrainJobStatus) -> str | None:
    if not (report := status.trainer_status) or (percent := report.progress_percentage) is None:
        return None
    step, steps = report.metric("step"), report.metric("steps")
    count = f", step {step} of {steps}" if step and steps else ""
    return f"{plain_bar(percent, 100)} {percent}%{count}"


def training_figures(status: TrainJobStatus, history: History, *, drawn: bool) -> dict[str, str]:
    """By label. With `drawn`, the loss has its curve."""
    metrics = status.trainer_status.metrics if status.trainer_status else None
    latest = {metric.name: metric.value for metric in metrics or []}
    points = history.series["loss"].points if "loss" in history.series else []
    loss = _number(latest.get("loss"), ".4f")
    if len(points) > 1:
        first, last = f"{points[0][1]:.4f}", f"{points[-1][1]:.4f}"
        loss = f"{first} {curve(points)} {last}" if drawn else f"{last}, from {first}"
    speed = _number(latest.get("tokens_per_second"), ",.0f") if status.is_training else None
    others = [f"{name} {value}" for name, value in latest.items() if name not in _OURS]
    figures = {
        "Loss": loss,
        "Held-out loss": _number(latest.get("held_out_loss"), ".4f"),
        "Speed": speed and f"{speed} tokens/s",
        "Time left": status.time_left,
        "Metrics": ", ".join(others[:_MOST_OTHERS]),
    }
    return {label: text for label, text in figures.items() if text}


def _number(text: str | None, form: str) -> str | None:
    """A job may report any text."""
    with contextlib.suppress(ValueError):
        if text and math.isfinite(value := float(text)):
            return format(value, form)
    return text
