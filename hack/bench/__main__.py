"""Runs Shunter and its peers in turn, and prints medians, spread and ratios."""

import argparse
import os
import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from hack.bench import experts, post_training, start_up, training
from hack.bench.operator import contenders, load, scale
from hack.bench.operator.kubeflow import Kubeflow
from hack.bench.report import OURS, in_turn, table

_PARTS = ("operator", "scale", "training", "post-training", "experts", "start-up")
_SEED_TASKS = "self_instruct_seed.alpaca.json"
_PEER_PATHS = ("TRAINER", "TRAINER_MANIFESTS", "JOBSET", "JOBSET_MANIFESTS")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.bench", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(), help=f"the directory of {_SEED_TASKS}")
    peer = "the binaries, Kubeflow Trainer's manifests/ and JobSet's config/"
    parser.add_argument("--kubeflow", type=Path, nargs=4, metavar=_PEER_PATHS, help=peer)
    options = parser.parse_args()
    data, rounds = (options.data / _SEED_TASKS).absolute(), options.rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    if set(options.parts) - {"operator", "scale"} and not data.is_file():
        parser.error(f"{data} does not exist; set SAMPLE_DATA, as docs/benchmarks.md says")
    paths = [path.absolute() for path in options.kubeflow or []]
    if missing := [path for path in paths if not path.exists()]:
        parser.error(f"--kubeflow: {missing[0]} does not exist")

    parts: dict[str, Callable[[], str]] = {
        "operator": partial(_operators, Kubeflow(*paths) if paths else None, rounds),
        "scale": _scale,
        "training": partial(training.run, data, rounds),
        "post-training": partial(post_training.run, data, rounds),
        "experts": partial(experts.run, data, rounds),
        "start-up": partial(start_up.run, data, rounds),
    }
    print(f"{_hardware()}. Medians of {rounds} runs, with the least and the most.\n", flush=True)
    for name in options.parts:
        print(parts[name](), flush=True)


def _operators(kubeflow: Kubeflow | None, rounds: int) -> str:
    starts: dict[str, load.Contender] = {OURS: contenders.shunter}
    starts |= {"Kubeflow Trainer": kubeflow} if kubeflow else {}
    starts["A bare client"] = contenders.bare_client
    runs = in_turn({name: partial(load.measure, start) for name, start in starts.items()}, rounds)
    return table("The operator", load.ROWS, runs, peer=list(starts)[1])


def _scale() -> str:
    return table("At scale, one run", scale.ROWS, in_turn({OURS: scale.measure}, 1), peer=None)


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB"


if __name__ == "__main__":
    main()
