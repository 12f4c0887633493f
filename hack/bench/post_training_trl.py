"""python -m hack.bench.post_training_trl dpo|grpo MODEL ROWS ROWS_PER_STEP DIRECTORY"""

import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset

from hack.bench.post_training import COMPLETION_LENGTH, GENERATIONS
from hack.bench.rewards import even_tokens
from hack.bench.training_trl import Clock, common_options, lora_config, write_outcome
from hack.bench.workload import MAX_LENGTH

# On a CPU, these were the fastest. Larger ones cost more in padding than they save.
_PAIRS_PER_PASS, _COMPLETIONS_PER_PASS = 1, 4


def main(objective: str, model: str, rows: Path, rows_per_step: int, directory: Path) -> None:
    dataset = Dataset.from_list(list(map(json.loads, rows.read_text().splitlines())))
    given = {
        "train_dataset": dataset,
        "peft_config": lora_config(),
        "callbacks": [clock := Clock()],
    }
    on_gpu = torch.cuda.is_available()
    if objective == "dpo":
        options = common_options(
            directory, rows_per_step, rows_per_step if on_gpu else _PAIRS_PER_PASS
        )
        trainer = trl.DPOTrainer(
            model, args=trl.DPOConfig(**options, max_length=MAX_LENGTH), **given
        )
    else:
        count = rows_per_step * GENERATIONS
        config = trl.GRPOConfig(
            **common_options(directory, count, count if on_gpu else _COMPLETIONS_PER_PASS),
            num_generations=GENERATIONS,
            max_completion_length=COMPLETION_LENGTH,
            shuffle_dataset=False,
        )
        trainer = trl.GRPOTrainer(model, even_tokens, config, **given)
    trainer.train()
    lines = [
        {"loss": line["loss"], "completion_length": line.get("completions/mean_length")}
        for line in trainer.state.log_history
        if "loss" in line
    ]
    write_outcome(directory, clock, {"lines": lines})


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
