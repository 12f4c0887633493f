"""What every training engine must do. The vendors' tests import this too, so it needs little."""

import json
import shutil

from shunter_steps.checkpoint.checkpoints import Checkpoint, checkpoint_directories
from shunter_steps.checkpoint.trained_weights import training_summary
from shunter_steps.core.checksums import check_weights

SAVING = ["save_every_n_steps=2", "keep_last_n_checkpoints=2", "save_last=false"]
_METRICS = {"step", "loss", "lr", "epoch", "seconds", "tokens_per_second"}
_SUMMARY = {"method", "dtype", "steps", "final_loss", "goodput", "lost_steps", "estimated_memory"}


def check_engine_contract(engine, workspace, train):
    """`train(*settings)` runs the engine on a prepared workspace, for five steps or more."""
    train(*SAVING)
    unbroken, summary = _lines(workspace), training_summary(workspace.trained)
    steps = len(unbroken)
    assert [line["step"] for line in unbroken] == list(range(1, steps + 1))
    assert all(line.keys() >= _METRICS for line in unbroken)
    assert summary.keys() >= _SUMMARY
    assert summary["engine"] == engine
    assert summary["steps"] == steps
    check_weights(workspace.trained)

    newest, older = map(Checkpoint.open, checkpoint_directories(workspace.checkpoints))
    assert [older.step, newest.step] == list(range(2, steps + 1, 2))[-2:]
    assert older.fingerprint["engine"] == engine

    # As if the pod had been lost soon after the older checkpoint.
    for directory in (newest.directory, workspace.trained):
        shutil.rmtree(directory)
    train(*SAVING)
    resumed = _lines(workspace)
    assert resumed[: older.step] == unbroken[: older.step]  # with their times
    assert resumed[older.step :] != unbroken[older.step :]
    assert [line["loss"] for line in resumed] == [line["loss"] for line in unbroken]
    check_weights(workspace.trained)


def _lines(workspace):
    return [json.loads(line) for line in workspace.metrics.read_text().splitlines()]
