"""Trains several workspaces in one torchrun launch, which is most of the cost of a test."""

import json
import sys
from pathlib import Path

import torch

from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.world import joined_world
from shunter_steps.train.__main__ import train


def train_all(work, processes, gpus=False):
    """`work` has each workspace's settings, by its folder."""
    from tests.support.commands import BIN, run

    torchrun = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    env = {"OMP_NUM_THREADS": 1} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    run(
        *torchrun,
        __file__,
        json.dumps({str(folder): args for folder, args in work.items()}),
        env=env,
        check=True,
    )


def save_logits(model, world, folder):
    tokens = torch.arange(40, 80, device=world.device)[None]
    with torch.no_grad():
        logits = model.eval()(tokens, example_lengths=[40], use_cache=False).logits
    if world.rank == 0:
        torch.save((tokens.cpu(), logits.float().cpu()), Path(folder, "logits.pt"))


if __name__ == "__main__":
    with joined_world() as world:
        for folder, entries in json.loads(sys.argv[1]).items():
            model = train(Workspace(Path(folder)), settings := parse_settings(entries), world)
            if settings.model_parts == 1:
                save_logits(model, world, folder)
