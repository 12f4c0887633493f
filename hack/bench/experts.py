"""The speed and memory of a small mixture of experts, in Shunter and TRL."""

import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from hack.bench import training_contenders as contenders
from hack.bench.report import OURS, Metrics, in_turn, table
from hack.bench.training import LOSS, MEMORY, SPEED, Contender
from hack.bench.training_inputs import Batches, random_model
from hack.bench.workload import FineTuning, downloaded_model
from shunter_steps.data.store import count_tokens

# Qwen3-30B-A3B's proportions, with SmolLM2's vocabulary: 146M parameters, of which 47M are active.
_SMALL = {
    "model_type": "qwen3_moe",
    "vocab_size": 49_152,
    "hidden_size": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}
_ON_A_GPU = {"hidden_size": 2048, "num_attention_heads": 16, "moe_intermediate_size": 768}


@dataclass(frozen=True)
class _InFull(FineTuning):
    @property
    def settings(self) -> list[str]:
        return [entry for entry in super().settings if "lora" not in entry]


def run(data: Path, rounds: int) -> str:
    on_gpu, tables = torch.cuda.is_available(), []
    with tempfile.TemporaryDirectory() as name:
        sizes = _SMALL | (_ON_A_GPU if on_gpu else {})
        model = random_model(Path(name, "model"), downloaded_model(), sizes)
        for method, kind in {"LoRA": FineTuning, "Full fine-tuning": _InFull}.items():
            job = kind(model, data, steps=30 if on_gpu else 6, examples_per_step=8, on_gpu=on_gpu)
            measure = partial(_measure, job, Batches.prepare(job, Path(name, method)))
            peers = {OURS: contenders.shunter, "TRL": contenders.trl}
            runs = in_turn({who: partial(measure, how) for who, how in peers.items()}, rounds)
            tables.append(table(f"{method} of 32 experts", [SPEED, MEMORY, LOSS], runs, "TRL"))
    return "\n".join(tables)


def _measure(job: FineTuning, batches: Batches, contender: Contender) -> Metrics:
    """The first step is not timed."""
    with tempfile.TemporaryDirectory() as directory:
        outcome = contender(job, batches, Path(directory))
    return {
        SPEED.label: count_tokens(list(chain(*outcome.steps[1:]))) / sum(outcome.seconds[1:]),
        MEMORY.label: outcome.memory / 2**30,
        LOSS.label: outcome.first_loss,
    }
