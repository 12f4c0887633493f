"""Model-written data and rewards for DPO, KTO and GRPO, and their runs in this process."""

import json

import torch

from shunter.training.objectives import parse_settings
from shunter_steps.models.world import World
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.trainer.engine import Run
from shunter_steps.trainer.loop import LoopEngine
from tests.support.tiny import save_rows

COUNTS = (3, 9, 1, 6, 12, 2, 8, 5)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def counting(n, step=1):
    return " ".join(map(str, range(1, n + 1, step)))


PAIRS = [
    {
        "prompt": [user(f"Count to {n}.")],
        "chosen": [assistant(counting(n))],
        "rejected": [assistant(counting(n + 4, 3))],
    }
    for n in COUNTS
]
LABELLED = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if n % 3 else "rejected"],
        "label": bool(n % 3),
    }
    for n, pair in enumerate(PAIRS)
]
PROMPTS = [{"prompt": [user(f"Count to {n}.")], "limit": n} for n in COUNTS]
ROWS_FOR = {"dpo": PAIRS, "kto": LABELLED, "grpo": PROMPTS}
REWARDS = f"grpo.rewards=[{__file__.replace('post_training', 'rewards')}:low_tokens]"
SAMPLING = [REWARDS, "grpo.num_generations=4", "grpo.max_completion_length=6"]


def settings_for(objective):
    return [f"objective={objective}", *(SAMPLING if objective == "grpo" else [])]


def lines_of(workspace):
    return list(map(json.loads, workspace.metrics.read_text().splitlines()))


def loaded_engine(workspace, rows, *entries):
    """The loop's engine and its objective, before the first step."""
    save_rows(workspace.dataset / "rows.jsonl", rows)
    settings, world = parse_settings(entries), World(0, 1, torch.device("cpu"))
    run, world = Run.on_world(
        workspace, settings, prepare(workspace, settings).shape, "loop", world
    )
    (engine := LoopEngine(run, world)).load(None)
    return engine, run.objective
