"""Whether a layout divides the devices, the batch and the model, and which ones would."""

import math

from shunter.api.errors import InvalidInput
from shunter.api.layout import Layout
from shunter.api.settings import Settings
from shunter.api.shape import Shape

# Those whose layers Shunter knows how to cut, and whose first weights it knows how to draw.
PLAIN_FAMILIES = ("llama", "qwen2", "qwen3")
_FIELD = "spec.trainer.args"


def check_devices(settings: Settings, layout: Layout) -> None:
    processes, parts = layout.processes, settings.model_parts
    if processes % parts:
        problem = f"parallel.tensor x parallel.pipeline is {parts}, with {processes} process(es)"
        fix = f"make it {_divisors(processes)}, or the processes a multiple of {parts}"
        raise InvalidInput(_FIELD, f"{problem}; {fix}")
    replicas, batch = processes // parts, settings.global_batch_size
    if settings.pretrain and batch % replicas:
        near = sorted(
            {max(1, batch // replicas) * replicas, math.ceil(batch / replicas) * replicas}
        )
        problem = f"global_batch_size={batch} does not divide among {replicas} data-parallel ranks"
        raise InvalidInput(_FIELD, f"{problem}; use {' or '.join(map(str, near))}")


def check_shape(settings: Settings, shape: Shape) -> None:
    if (settings.model_parts > 1 or settings.from_scratch) and shape.family not in PLAIN_FAMILIES:
        what = "parallel.*" if settings.model_parts > 1 else "starting from random weights"
        problem = f"{what} is not for {shape.family} models"
        raise InvalidInput(_FIELD, f"{problem}; use one of {', '.join(PLAIN_FAMILIES)}")
    sizes = {
        "heads": shape.heads,
        "key-value heads": shape.kv_heads,
        "intermediate features": shape.intermediate,
        "vocabulary entries": shape.vocabulary,
    }
    for name, size in sizes.items():
        if size % settings.tensor:
            problem = f"parallel.tensor={settings.tensor} does not divide the model's {size} {name}"
            raise InvalidInput(_FIELD, f"{problem}; use {_divisors(math.gcd(*sizes.values()))}")
    if shape.layers % settings.pipeline:
        problem = f"parallel.pipeline={settings.pipeline} does not divide {shape.layers} layers"
        raise InvalidInput(_FIELD, f"{problem}; use {_divisors(shape.layers)}")
    widths = (size // settings.tensor for matrix in shape.projections.values() for size in matrix)
    if settings.dtype == "fp8" and any(width % 16 for width in widths):
        raise InvalidInput(_FIELD, "dtype=fp8 needs matrices in multiples of 16; use dtype=bf16")


def _divisors(number: int) -> str:
    *others, last = [n for n in range(1, min(number, 1024) + 1) if not number % n]
    return f"{', '.join(map(str, others))} or {last}" if others else str(last)
