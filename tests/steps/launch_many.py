"""Trains several workspaces in one torchrun launch, which is most of the cost of a test."""

import json
import sys
from pathlib import Path

import torch

from shunter.api.settings import parse_settings
from shunter_steps.train.__main__ import train
from shunter_steps.train.world import joined_world
from shunter_steps.workspace import Workspace

with joined_world() as world:
    for folder, entries in json.loads(sys.argv[1]).items():
        model = train(Workspace(Path(folder)), parse_settings(entries), world).eval()
        tokens = torch.arange(40, 80, device=world.device)[None]
        with torch.no_grad():
            logits = model(tokens, example_lengths=[40], use_cache=False).logits
        if world.rank == 0:
            torch.save((tokens.cpu(), logits.float().cpu()), Path(folder, "logits.pt"))
