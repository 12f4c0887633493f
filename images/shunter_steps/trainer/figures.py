"""What the engines with a loop of ours say of a step, and of the model before the first."""

import math
import time
from collections.abc import Sequence
from typing import Any

from shunter_steps.core.step import StepError, log
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Example
from shunter_steps.telemetry.metrics import StepMetrics

NOTES = "notes.json"


def count_tokens(batch: Sequence[Example]) -> int:
    return sum(len(example.tokens) for example in batch)


def count_targets(batch: Sequence[Example]) -> int:
    return sum(int(example.is_target.sum()) for example in batch)


def step_metrics(
    order: DataOrder,
    step: int,
    batch: Sequence[Example],
    started: float,
    *,
    loss: float,
    lr: float,
    grad_norm: float,
) -> StepMetrics:
    """Of a step that ends now. `started` is from `time.perf_counter`."""
    tokens, seconds = count_tokens(batch), time.perf_counter() - started
    return StepMetrics(
        step=step,
        loss=loss,
        lr=lr,
        grad_norm=grad_norm,
        epoch=order.epoch(step),
        examples=len(batch),
        tokens=tokens,
        target_tokens=count_targets(batch),
        seconds=round(seconds, 4),
        tokens_per_second=round(tokens / seconds, 1),
    )


def check_finite(step: int, loss: float, grad_norm: float) -> None:
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        problem = f"at step {step} the loss is {loss} and the gradient norm {grad_norm}"
        raise StepError(f"{problem}; lower optimizer.lr")


def notes_before_training(held_out_loss: float | None, examples: int) -> dict[str, Any]:
    """For summary.json. They cannot be worked out again, so they travel with the checkpoints."""
    if held_out_loss is None:
        return {}
    log.info("Before training, the loss on %d held-out examples is %.4f", examples, held_out_loss)
    return {"held_out_examples": examples, "held_out_loss_before": held_out_loss}
