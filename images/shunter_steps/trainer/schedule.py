"""The learning rate, as a function of the step."""

import math

from shunter.training.settings import Settings

_DEFAULT_WARMUP_SHARE = 0.03


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    """Steps count from 1. Neither the first nor the last is wasted on a rate of zero."""
    warmup = settings.warmup_steps
    if warmup is None:
        warmup = int(steps * _DEFAULT_WARMUP_SHARE)
    if step <= warmup:
        return settings.learning_rate * step / warmup
    elapsed = (step - 1 - warmup) / (steps - warmup)
    shares = {
        "cosine": (1 + math.cos(math.pi * elapsed)) / 2,
        "linear": 1 - elapsed,
        "constant": 1.0,
    }
    return settings.learning_rate * shares[settings.schedule]
