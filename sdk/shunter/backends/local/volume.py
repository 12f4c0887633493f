"""A local run's volume, which is a directory under $SHUNTER_HOME."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Generator
from datetime import datetime
from pathlib import Path

from shunter.api.annotations import RESUME_FROM
from shunter.api.errors import BackendError
from shunter.api.names import CHECKPOINTS_DIR
from shunter.api.status import Contents, PvcChoice
from shunter.backends.base import StoredJob
from shunter.backends.local.run_directory import RunDirectory
from shunter.backends.output_sender import CHUNK
from shunter.backends.state_files import Damaged, read_stored, write_stored
from shunter.backends.volume import Volume, VolumeReader
from shunter.lifecycle.observed import PvcState
from shunter.lifecycle.retention import INPUT_STEPS, contents


class LocalVolume(Volume):
    """The directory that stands in for a job's PVC."""

    def __init__(self, run: RunDirectory, job: StoredJob, choice: PvcChoice) -> None:
        self._run, self._job, self._pvc = run, job, choice.name
        self.path = run.volume(choice.name) / (choice.folder or "")
        self.results_path: Path = self.path / "output"
        self.location, self.results = str(self.path), str(self.results_path)

    def state(self) -> PvcState | None:
        owner = self._job.uid if self._run.own_volume(self._pvc).is_dir() else ""
        return PvcState(name=self._pvc, owner_uid=owner) if self.path.is_dir() else None

    def open(self) -> contextlib.nullcontext[VolumeReader]:
        return contextlib.nullcontext(VolumeReader(_run_python, self.location))

    def share_checkpoints(self) -> dict[str, str]:
        return {RESUME_FROM: f"file://{self.path / CHECKPOINTS_DIR}"}

    def is_empty(self) -> bool:
        return not self._run.has_runner() and not any(files for _, _, files in os.walk(self.path))

    def has_files_outside_output(self) -> bool:
        status = self._job.status
        starts = [span.started for span in status.spans or [] if span.step not in INPUT_STEPS]
        if contents(status) != Contents.FILES or not starts:
            return False
        since = datetime.fromisoformat(min(starts)).timestamp() + 1  # the start was rounded down
        tops = (top for top in self.path.iterdir() if top != self.results_path)
        paths = (path for top in tops for path in [top, *top.rglob("*")])
        return any(path.is_file() and path.stat().st_mtime > since for path in paths)

    def recorded_copy(self) -> Path | None:
        with contextlib.suppress(Damaged):
            if directory := read_stored(self._run.copy).get("folder"):
                return Path(directory)
        return None

    def record_copy(self, directory: Path) -> None:
        write_stored(self._run.copy, {"folder": str(directory.absolute())})


def _run_python(arguments: list[str]) -> Generator[bytes, None, None]:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], stdout=pipe, stderr=pipe) as process:
        assert process.stdout
        while chunk := process.stdout.read(CHUNK):
            yield chunk
        errors = process.communicate()[1].decode(errors="replace").splitlines()
    if process.returncode:
        raise BackendError(": ".join(["cannot read the results", *errors[-1:]]))
