"""The speed and memory of LoRA in Shunter, stock torchtune and TRL."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from hack.bench import training_contenders as contenders
from hack.bench.report import OURS, Metrics, Row, in_turn, table
from hack.bench.training_inputs import LLAMA_3_2_1B, Batches, random_model, without_shared_prefix
from hack.bench.training_limit import best_rate, operations
from hack.bench.workload import FineTuning, downloaded_model
from shunter_steps.data.store import count_tokens
from shunter_steps.models.packing import shared_length

SPEED, SHARE = Row("Speed", "tokens/s"), Row("Share of the matrix-multiply limit", "%")
MEMORY, LOSS = Row("Peak memory", "GiB", 2), Row("First step's loss", digits=5)
Contender = Callable[[FineTuning, Batches, Path], contenders.Outcome]
_CONTENDERS: dict[str, Contender] = {
    OURS: contenders.shunter,
    "torchtune": contenders.torchtune,
    "TRL": contenders.trl,
}


def run(data: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        if torch.cuda.is_available():
            model = random_model(top / "llama", downloaded_model(), LLAMA_3_2_1B)
            # Compilation takes up several steps, as each new length may start another.
            job, skipped = FineTuning(model, data, steps=40, on_gpu=True), 10
            title = f"LoRA on Llama 3.2 1B's shape, bf16, {torch.cuda.get_device_name()}"
        else:
            job, skipped = FineTuning(downloaded_model(), data, steps=8), 1
            title = "LoRA on SmolLM2-135M, fp32"
        own = replace(job, data=without_shared_prefix(data, top / "own-prompts.json"))
        cases = {title: job, "The same with no shared system prompt": own}
        return "\n".join(
            _compare(name, case, skipped, rounds, top / str(index))
            for index, (name, case) in enumerate(cases.items())
        )


def _compare(title: str, job: FineTuning, skipped: int, rounds: int, top: Path) -> str:
    batches, rate = Batches.prepare(job, top / "inputs"), best_rate(job.on_gpu)

    def measure(contender: Contender) -> Metrics:
        with tempfile.TemporaryDirectory(dir=top) as directory:
            outcome = contender(job, batches, Path(directory))
        assert len(outcome.seconds) == len(outcome.steps), outcome.seconds
        timed, seconds = list(chain(*outcome.steps[skipped:])), sum(outcome.seconds[skipped:])
        figures = {
            SPEED.label: count_tokens(timed) / seconds,
            SHARE.label: 100 * operations(job.shape, timed) / rate / seconds,
            MEMORY.label: outcome.memory / 2**30,
        }
        begins_alike = len(outcome.steps[0]) == len(batches.steps[0])
        return figures | ({LOSS.label: outcome.first_loss} if begins_alike else {})

    runs = in_turn({who: partial(measure, how) for who, how in _CONTENDERS.items()}, rounds)
    timed = list(chain(*batches.steps[skipped:]))
    allowed = count_tokens(timed) * rate / operations(job.shape, timed)
    spared = sum(shared_length(step) * (len(step) - 1) for step in batches.steps[skipped:])
    return (
        f"{table(title, [SPEED, SHARE, MEMORY, LOSS], runs, 'torchtune')}\n"
        f"Shunter's steps {skipped + 1} to {job.steps} are timed, and hold "
        f"{count_tokens(timed):,} tokens, of which a shared prefix spares {spared:,}. "
        f"The best matmul ran at {rate / 1e9:,.0f} "
        f"GFLOP/s, which would allow {allowed:,.0f} tokens/s.\n"
    )
