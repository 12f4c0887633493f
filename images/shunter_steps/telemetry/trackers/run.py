"""What makes the attempts of a job, and the jobs that go on from it, one run of a tracker."""

import os
import sys
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from shunter.api.redaction import redact_text, secret_values
from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.objectives import parse_settings
from shunter.training.settings import split_entries
from shunter.training.topology import Topology
from shunter_steps.core.fence import ATTEMPTS
from shunter_steps.core.step import job_name
from shunter_steps.core.workspace import Workspace, read_record, write_record

_RECORD = "tracking.json"


def tracking_folder(workspace: Workspace) -> Path:
    """Among the attempts, which `prepare` clears when a claim serves another job."""
    return workspace.checkpoints / ATTEMPTS / "trackers"


@dataclass(frozen=True)
class TrackedRun:
    id: str
    name: str
    from_step: int
    """Of the checkpoint from which this job started."""
    entries: list[str]

    @classmethod
    def of(cls, workspace: Workspace) -> "TrackedRun | None":
        return cls._read(tracking_folder(workspace))

    @classmethod
    def join(cls, workspace: Workspace, checkpoint: Path | None, step: int) -> "TrackedRun":
        if run := cls.of(workspace):
            return run
        earlier = cls._read(checkpoint) if checkpoint else None
        secrets = secret_values(os.environ)
        given = (word for word in sys.argv[1:] if "=" in word and not word.startswith("-"))
        run = cls(
            id=earlier.id if earlier else uuid.uuid4().hex[:16],
            name=earlier.name if earlier else job_name() or "shunter",
            from_step=step,
            entries=[redact_text(word, secrets) for word in given],
        )
        tracking_folder(workspace).mkdir(parents=True, exist_ok=True)
        run.save_in(tracking_folder(workspace))
        return run

    def save_in(self, folder: Path) -> None:
        write_record(folder / _RECORD, asdict(self))

    def parameters(self) -> dict[str, object]:
        engine = Topology.from_environment().engine
        if (
            engine == TorchtuneSpec.name
        ):  # its config holds the defaults, and it has keys of its own
            return {"engine": engine, **split_entries(self.entries, "trainer.args")}
        values = parse_settings(self.entries).model_dump(by_alias=True, mode="json")
        return {"engine": engine} | {k: v for k, v in values.items() if v is not None}

    @classmethod
    def _read(cls, folder: Path) -> "TrackedRun | None":
        path = folder / _RECORD
        return cls(**read_record(path, "the trainer")) if path.exists() else None
