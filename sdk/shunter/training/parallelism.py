"""Checks that the `parallel.*` settings divide the devices, the batch and the model."""

import math
from collections.abc import Callable, Iterable

from shunter.api.errors import InvalidInput
from shunter.training.families import FAMILIES, ModelFamily
from shunter.training.settings import ARGS_FIELD, Settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology

_FROM_SCRATCH = "starting from random weights"
_ABILITIES: dict[str, Callable[[ModelFamily], object]] = {
    "parallel.tensor": lambda family: family.parallel_plan,
    "parallel.pipeline": lambda family: family.parallel_plan is not None,
    "parallel.expert": lambda family: family.experts,
    "parallel.context": lambda family: family.context_parallel,
    _FROM_SCRATCH: lambda family: family.parallel_plan is not None,
}


def check_devices(settings: Settings, topology: Topology) -> None:
    processes, parts = topology.processes, settings.process_multiple
    if chip := topology.chip:
        degrees = [n for n in chip.tensor_degrees if not topology.processes_per_node % n]
        if settings.tensor not in degrees:
            where = f"{topology.processes_per_node} cores of a {topology.device}"
            problem = f"Neuron cannot run parallel.tensor={settings.tensor} on {where}"
            raise InvalidInput(ARGS_FIELD, f"{problem}; use {either(degrees)}")
    if processes % parts:
        factors = " x ".join(key for key, size in _sizes(settings).items() if size > 1)
        problem = f"{factors} is {parts}, with {processes} process(es)"
        fix = f"make it {_divisors(processes)}, or the processes a multiple of {parts}"
        raise InvalidInput(ARGS_FIELD, f"{problem}; {fix}")
    replicas, batch = processes // parts * settings.expert, settings.global_batch_size
    if settings.reads_corpus and batch % replicas:
        below = batch - batch % replicas
        problem = f"global_batch_size={batch} does not divide among {replicas} data-parallel ranks"
        raise InvalidInput(
            ARGS_FIELD, f"{problem}; use {either(filter(None, (below, below + replicas)))}"
        )


def check_shape(settings: Settings, shape: Shape) -> None:
    for what, is_able in _ABILITIES.items():
        is_wanted = settings.from_scratch if what == _FROM_SCRATCH else _sizes(settings)[what] > 1
        if is_wanted and not is_able(shape.family):
            problem = f"{what} is not supported for {shape.model_type} models"
            able = (name for name, family in FAMILIES.items() if is_able(family))
            raise InvalidInput(ARGS_FIELD, f"{problem}; use one of {', '.join(able)}")
    sizes = {
        "heads": shape.heads,
        "key-value heads": shape.kv_heads,
        "intermediate features": shape.intermediate,
        "vocabulary entries": shape.vocabulary,
    }
    for name, size in sizes.items():
        if size % settings.tensor:
            problem = f"parallel.tensor={settings.tensor} does not divide the model's {size} {name}"
            raise InvalidInput(ARGS_FIELD, f"{problem}; use {_divisors(math.gcd(*sizes.values()))}")
    if shape.layers % settings.pipeline:
        problem = f"parallel.pipeline={settings.pipeline} does not divide {shape.layers} layers"
        raise InvalidInput(ARGS_FIELD, f"{problem}; use {_divisors(shape.layers)}")
    if (shape.experts or 1) % settings.expert:
        problem = f"parallel.expert={settings.expert} does not divide {shape.experts} experts"
        raise InvalidInput(ARGS_FIELD, f"{problem}; use {_divisors(shape.experts or 1)}")
    if (heads := shape.heads // settings.tensor) % settings.context:
        problem = f"parallel.context={settings.context} does not divide a process's {heads} heads"
        raise InvalidInput(ARGS_FIELD, f"{problem}; use {_divisors(heads)}")
    widths = (size // settings.tensor for m in shape.matrices for size in (m.rows, m.columns))
    if settings.dtype == "fp8" and any(width % 16 for width in widths):
        raise InvalidInput(
            ARGS_FIELD, "dtype=fp8 needs matrices in multiples of 16; use dtype=bf16"
        )


def either(values: Iterable[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def _sizes(settings: Settings) -> dict[str, int]:
    names = ("tensor", "pipeline", "expert", "context")
    return {f"parallel.{name}": getattr(settings, name) for name in names}


def _divisors(number: int) -> str:
    return either(n for n in range(1, min(number, 1024) + 1) if not number % n)
