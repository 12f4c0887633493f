"""Runs the mirror's uploads in a separate process, so that an outage never delays training."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shunter.protocol.termination import MIRROR_VARIABLE
from shunter_steps.core.workspace import Workspace
from shunter_steps.telemetry.heartbeat import heartbeat


class Mirror:
    """The process that uploads checkpoints, if the job has `shunter/checkpoints-to`."""

    def __init__(self, workspace: Workspace) -> None:
        self._process = None
        if os.environ.get(MIRROR_VARIABLE):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shunter_steps.checkpoint.sending"],
                env=os.environ | {"SHUNTER_WORKSPACE": str(workspace.root)},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )

    def finish(self) -> None:
        """Wait for one last round of uploads."""
        if self._process:
            heartbeat.expect("while mirroring", limit := heartbeat.limits.save, patience=limit)
            self._process.communicate(b"\n")

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


@contextmanager
def mirroring(workspace: Workspace, *, finishing: bool = True) -> Iterator[Mirror]:
    """Run the mirror. Without `finishing`, the last upload is left to the exporter, on a CPU."""
    mirror = Mirror(workspace)
    try:
        yield mirror
        if finishing:
            mirror.finish()
    finally:
        mirror.kill()
