"""python -m hack.bench.training_trl lora|full MODEL TOKENS EXAMPLES_PER_STEP DIRECTORY"""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from hack.bench.workload import LEARNING_RATE, MAX_LENGTH, RANK
from shunter_steps.data.store import TokenStore

_MODULES = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


class Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def lora_config(has_experts: bool = False) -> Any:
    if has_experts:
        return LoraConfig(
            r=RANK, lora_alpha=2 * RANK, target_modules=_MODULES[:3], target_parameters=_EXPERTS
        )
    return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=_MODULES)


def common_options(directory: Path, per_step: int, per_pass: int) -> dict[str, Any]:
    """What the configs of all TRL's trainers share."""
    on_gpu = torch.cuda.is_available()
    return {
        "output_dir": str(directory),
        "model_init_kwargs": {"dtype": "bfloat16" if on_gpu else "float32"},
        "per_device_train_batch_size": per_pass,
        "gradient_accumulation_steps": per_step // per_pass,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "cosine",
        "gradient_checkpointing": False,
        "bf16": on_gpu,
        "use_cpu": not on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def write_outcome(directory: Path, clock: Clock, fields: dict[str, Any]) -> None:
    outcome = {
        "seconds": [end - start for start, end in pairwise(clock.marks)],
        "gpu_memory": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
    }
    (directory / "outcome.json").write_text(json.dumps(outcome | fields))


def main(
    method: str, model: str, store: TokenStore, examples_per_step: int, directory: Path
) -> None:
    rows = []
    for example in (store[index] for index in range(len(store))):
        tokens = example.tokens.astype(np.int64)
        rows.append({"input_ids": tokens, "labels": np.where(example.is_target, tokens, -100)})
    # On a CPU, padding costs more than a larger batch saves.
    batch_size = examples_per_step if torch.cuda.is_available() else 1
    has_experts = "num_experts_per_tok" in Path(model, "config.json").read_text()
    trainer = SFTTrainer(
        model,
        SFTConfig(
            **common_options(directory, examples_per_step, batch_size), max_length=MAX_LENGTH
        ),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora_config(has_experts) if method == "lora" else None,
        callbacks=[clock := Clock()],
    )
    trainer.train()
    write_outcome(directory, clock, {"first_loss": trainer.state.log_history[0]["loss"]})


if __name__ == "__main__":
    main(
        sys.argv[1], sys.argv[2], TokenStore(Path(sys.argv[3])), int(sys.argv[4]), Path(sys.argv[5])
    )
