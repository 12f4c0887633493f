"""The speed and memory of DPO and GRPO with LoRA, in Shunter and TRL."""

import json
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hack.bench import rewards
from hack.bench.report import OURS, Metrics, Row, in_turn, table
from hack.bench.training_contenders import run_measured
from hack.bench.training_inputs import LLAMA_3_2_1B, random_model
from hack.bench.workload import BIN, FineTuning, downloaded_model

GENERATIONS, COMPLETION_LENGTH = 8, 48
MEMORY, LENGTH = Row("Peak memory", "GiB", 2), Row("Mean completion", "tokens", 1)
LOSS = Row("First step's loss", digits=5)
_LONGEST_TEXT = 600  # characters, so that neither trainer has anything to cut


@dataclass(frozen=True)
class PostTraining(FineTuning):
    """The same LoRA under another objective, on the rows in their order."""

    objective: str = "dpo"

    @property
    def settings(self) -> list[str]:
        sampling = [
            f"grpo.rewards=[{rewards.__file__}:even_tokens]",
            f"grpo.num_generations={GENERATIONS}",
            f"grpo.max_completion_length={COMPLETION_LENGTH}",
        ]
        own = sampling if self.objective == "grpo" else []
        return [*super().settings, f"objective={self.objective}", "shuffle=false", *own]

    @property
    def speed(self) -> Row:
        return Row("Speed", "completions/s" if self.objective == "grpo" else "pairs/s", 2)

    def figures(self, seconds: list[float], memory: float, lines: list[dict[str, Any]]) -> Metrics:
        """The first step is not timed, nor on a GPU those that may compile."""
        skipped, is_grpo = 10 if self.on_gpu else 1, self.objective == "grpo"
        count = (len(seconds) - skipped) * self.examples_per_step * (GENERATIONS if is_grpo else 1)
        figures = {self.speed.label: count / sum(seconds[skipped:]), MEMORY.label: memory / 2**30}
        if not is_grpo:
            return figures | {LOSS.label: lines[0]["loss"]}
        lengths = [line["completion_length"] for line in lines[skipped:]]
        return figures | {LENGTH.label: sum(lengths) / len(lengths)}


def run(seed_tasks: Path, rounds: int) -> str:
    on_gpu, tables = torch.cuda.is_available(), []
    with tempfile.TemporaryDirectory() as name:
        top, model = Path(name), downloaded_model()
        model = random_model(top / "llama", model, LLAMA_3_2_1B) if on_gpu else model
        where = "Llama 3.2 1B's shape, bf16" if on_gpu else "SmolLM2-135M, fp32"
        for objective, batch, steps in (("dpo", 4, 7), ("grpo", 2, 4)):
            steps = 30 if on_gpu else steps
            data = _write_rows(seed_tasks, top / f"{objective}.jsonl", objective, batch * steps)
            job = PostTraining(model, data, steps, batch, on_gpu, objective)
            runs = in_turn({OURS: partial(_shunter, job), "TRL": partial(_trl, job)}, rounds)
            rows = [job.speed, MEMORY, LENGTH if objective == "grpo" else LOSS]
            tables.append(table(f"{objective.upper()} with LoRA on {where}", rows, runs, "TRL"))
    return "\n".join(tables)


def _write_rows(seed_tasks: Path, path: Path, objective: str, count: int) -> Path:
    """The tasks as prompts. A pair prefers a task's own answer to that of the task before."""
    tasks = [
        ("\n\n".join(filter(None, (task["instruction"], task["input"]))), task["output"])
        for task in json.loads(seed_tasks.read_bytes())
    ]
    tasks = [task for task in tasks if max(map(len, task)) <= _LONGEST_TEXT][:count]
    with path.open("w") as file:
        for index, (question, answer) in enumerate(tasks):
            row = {"prompt": [{"role": "user", "content": question}]}
            if objective == "dpo":
                texts = {"chosen": answer, "rejected": tasks[index - 1][1]}
                row |= {key: [{"role": "assistant", "content": t}] for key, t in texts.items()}
            print(json.dumps(row), file=file)
    return path


def _shunter(job: PostTraining) -> Metrics:
    with tempfile.TemporaryDirectory() as name:
        results = Path(name, "results")
        command: list[str | Path] = [
            BIN / "shunter",
            "run",
            "--local",
            job.train_job(Path(name)),
            "--output",
            results,
        ]
        memory = run_measured(command, SHUNTER_HOME=f"{name}/home")
        lines = list(map(json.loads, (results / "metrics.jsonl").read_text().splitlines()))
        on_device = json.loads((results / "summary.json").read_bytes())["peak_memory"]
    assert not any(line.get("groups_without_signal") for line in lines), "Shunter skipped a group"
    return job.figures(
        [line["seconds"] for line in lines], on_device if job.on_gpu else memory, lines
    )


def _trl(job: PostTraining) -> Metrics:
    with tempfile.TemporaryDirectory() as name:
        script = [sys.executable, "-m", "hack.bench.post_training_trl", job.objective]
        memory = run_measured([*script, job.model, job.data, str(job.examples_per_step), name])
        said = json.loads(Path(name, "outcome.json").read_bytes())
    return job.figures(said["seconds"], said["gpu_memory"] or memory, said["lines"])
