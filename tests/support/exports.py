"""A job's steps from `prepare` to the results, in this process."""

import torch

from shunter.training.objectives import parse_settings
from shunter_steps.checkpoint.restore import prepare_recovery
from shunter_steps.export.results import write_results
from shunter_steps.models.world import World
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.train.__main__ import train
from tests.support.tiny import ROWS, save_rows


def trained(workspace, *entries, rows=ROWS):
    """Returns the model as the loop left it."""
    save_rows(workspace.dataset / "rows.jsonl", rows)
    workspace.output.mkdir(exist_ok=True)
    settings = parse_settings(entries)
    prepare_recovery(workspace, prepare(workspace, settings))
    return train(workspace, settings, World(0, 1, torch.device("cpu"))).eval()


def trained_and_exported(workspace, *entries, rows=ROWS):
    model = trained(workspace, *entries, rows=rows)
    write_results(workspace)
    return model
