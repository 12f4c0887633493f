"""Sends metrics to Weights & Biases."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import wandb

from shunter_steps.core.workspace import Workspace, read_record, write_record
from shunter_steps.telemetry.trackers.senders import Outcome, TrackedRun, tracking_directory


class WandbRun:
    """A run in Weights & Biases, which reports its last step when it is resumed."""

    def __init__(self, run: TrackedRun, workspace: Workspace) -> None:
        is_offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        scratch = os.environ.get("SHUNTER_SCRATCH") or tempfile.gettempdir()
        os.environ.setdefault("WANDB_DIR", str(workspace.output) if is_offline else scratch)
        os.environ.setdefault("WANDB_PROJECT", "shunter")
        os.environ.setdefault("WANDB_RUN_ID", run.id)
        os.environ.setdefault("WANDB_NAME", run.name)
        wandb.teardown()  # clears the state of a failed try
        # This process is not the trainer, so its console, code and system metrics are useless.
        settings = wandb.Settings(
            console="off",
            silent=True,
            symlink=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            finish_timeout_raises=True,
        )
        self._run = wandb.init(resume="allow", settings=settings)
        self._run.config.update(run.parameters(), allow_val_change=True)  # type: ignore[no-untyped-call]
        self.sent = max(0, self._run.step - 1)
        directory = Path(self._run.dir).parent
        self.location = f"{directory}, for wandb sync" if is_offline else str(self._run.url)
        if is_offline:
            _delete_earlier_copy(directory, tracking_directory(workspace) / "wandb.json")

    def send(self, steps: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        for step, values in steps:
            self._run.log(dict(values), step=step, commit=True)

    def close(self, outcome: Outcome) -> None:
        if outcome is Outcome.STOPPED:
            self._run.mark_preempting()
        self._run.finish(exit_code=int(outcome is not Outcome.FINISHED))
        wandb.teardown()


def _delete_earlier_copy(directory: Path, record: Path) -> None:
    """Delete the previous offline run, which may be truncated. Each sender rewrites all steps."""
    earlier = read_record(record, "the trainer")["folder"] if record.exists() else directory.name
    if earlier != directory.name:
        shutil.rmtree(directory.with_name(earlier), ignore_errors=True)
    write_record(record, {"folder": directory.name})
