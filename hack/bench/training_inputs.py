"""What every contender is given: the same weights, and the same tokens in the same order."""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hack.bench.workload import FineTuning, environment
from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Example, TokenStore, finish_store, write_examples

LLAMA_3_2_1B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Batches:
    steps: list[list[Example]]
    """As Shunter draws them."""
    store: Path
    """The same examples in that order, for the peers."""

    @classmethod
    def prepare(cls, job: FineTuning, directory: Path) -> "Batches":
        workspace = Workspace(directory)
        workspace.dataset.mkdir(parents=True)
        workspace.model.symlink_to(job.model.resolve())
        shutil.copy(job.data, workspace.dataset)
        subprocess.run(
            [sys.executable, "-m", "shunter_steps.prepare", *job.settings],
            env=environment() | {"SHUNTER_WORKSPACE": str(directory)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        store = TokenStore(workspace.prepared)
        order = DataOrder(len(store), parse_settings(job.settings))
        steps = [[store[index] for index in order.batch(n + 1)] for n in range(job.steps)]
        counts = write_examples(directory / "ordered", (each for step in steps for each in step))
        finish_store(directory / "ordered", store.record | counts)
        return cls(steps, directory / "ordered")


def without_shared_prefix(data: Path, path: Path) -> Path:
    """The same Alpaca rows, each with its instruction in place of the default system prompt."""
    rows = [
        {
            "system": row["instruction"],
            "instruction": row["input"] or "Go.",
            "output": row["output"],
        }
        for row in json.loads(data.read_bytes())
    ]
    path.write_text(json.dumps(rows))
    return path


def random_model(directory: Path, tokenizer: Path, sizes: Mapping[str, Any]) -> Path:
    """Speed depends on the shape alone, and the real weights are gated."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(**sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(directory)
    return directory
