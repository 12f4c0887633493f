"""One run of each trainer, as its own command line starts it."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from hack.bench.memory import peak_memory
from hack.bench.training_inputs import Batches
from hack.bench.workload import BIN, MAX_LENGTH, FineTuning, environment
from shunter.training.objectives import parse_settings
from shunter_steps.data.store import Example, count_targets, count_tokens


@dataclass(frozen=True)
class Outcome:
    steps: list[list[Example]]
    seconds: list[float]
    first_loss: float
    memory: float
    """In bytes: the GPU's, or else that of all the command's processes together."""


def shunter(job: FineTuning, batches: Batches, directory: Path) -> Outcome:
    results = directory / "results"
    resident = run_measured(
        [BIN / "shunter", "run", "--local", job.train_job(directory), "--output", results],
        SHUNTER_HOME=str(directory / "home"),
    )
    steps = [json.loads(line) for line in (results / "metrics.jsonl").read_text().splitlines()]
    expected = [count_tokens(step) for step in batches.steps]
    assert [step["tokens"] for step in steps] == expected, "the peers get other examples"
    on_device = json.loads((results / "summary.json").read_bytes())["peak_memory"]
    seconds = [step["seconds"] for step in steps]
    return Outcome(batches.steps, seconds, steps[0]["loss"], on_device if job.on_gpu else resident)


def torchtune(job: FineTuning, batches: Batches, directory: Path) -> Outcome:
    """The stock recipe, with our tokens, packed and compiled. A pack holds about four examples.

    On a CPU, these were no faster and held more: no compilation, the chunked loss, and unpacked
    batches of 1 x 4 and 2 x 2.
    """
    packs = _packs(batches)[:-1]  # the last is part empty
    source = {"source": str(batches.store), "packed": True}
    changes = {
        "tokenizer": {"_component_": "shunter_steps.tune.data.Padding"},
        "dataset": {"_component_": "shunter_steps.tune.data.prepared", **source},
        "gradient_accumulation_steps": 1,
        "max_steps_per_epoch": len(packs),
        "compile": job.on_gpu or bool(shutil.which("g++")),
        "log_peak_memory_stats": job.on_gpu,
    }
    if not job.on_gpu:
        changes["loss"] = {"_component_": "torch.nn.CrossEntropyLoss"}
    resident = run_measured(job.tune_command(directory, changes))
    steps = [
        {name: float(value) for name, value in re.findall(r"(\w+):(\S+)", line)}
        for line in next(directory.glob("logs/log_*.txt")).read_text().splitlines()
    ]
    # Its rate counts the answers' tokens alone.
    seconds = [
        count_targets(pack) / step["tokens_per_second_per_gpu"]
        for step, pack in zip(steps, packs, strict=True)
    ]
    memory = max(step["peak_memory_alloc"] for step in steps) * 2**30 if job.on_gpu else resident
    return Outcome(packs, seconds, steps[0]["loss"], memory)


def _packs(batches: Batches) -> list[list[Example]]:
    """torchtune fills them in order, and cuts no example."""
    packs: list[list[Example]] = [[]]
    for example in chain.from_iterable(batches.steps):
        if count_tokens([*packs[-1], example]) > MAX_LENGTH:
            packs.append([])
        packs[-1].append(example)
    return packs


def trl(job: FineTuning, batches: Batches, directory: Path) -> Outcome:
    script = [sys.executable, "-m", "hack.bench.training_trl"]
    method = parse_settings(job.settings).method
    resident = run_measured(
        [*script, method, job.model, batches.store, str(job.examples_per_step), directory]
    )
    said = json.loads((directory / "outcome.json").read_bytes())
    return Outcome(
        batches.steps, said["seconds"], said["first_loss"], said["gpu_memory"] or resident
    )


def run_measured(command: Sequence[str | Path], **variables: str) -> int:
    """Returns the peak of resident memory."""
    with peak_memory() as peak:
        done = subprocess.run(
            command, env=environment() | variables, capture_output=True, text=True
        )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return peak.bytes
