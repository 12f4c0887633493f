"""Trains several workspaces in one torchrun launch, which is most of the cost of a test."""

import json
import sys
from pathlib import Path

from shunter.api.settings import parse_settings
from shunter_steps.train.__main__ import train
from shunter_steps.train.world import joined_world
from shunter_steps.workspace import Workspace

with joined_world() as world:
    for folder, entries in json.loads(sys.argv[1]).items():
        train(Workspace(Path(folder)), parse_settings(entries), world)
