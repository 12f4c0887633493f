"""Runs `sending` in a process of its own, so that no outage of the mirror holds up a step."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shunter.protocol.termination import MIRROR_VARIABLE
from shunter_steps.core.workspace import Workspace
from shunter_steps.telemetry.heartbeat import heartbeat


class Mirror:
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
        """Sends what is left, with one try."""
        if self._process:
            heartbeat.expect("while mirroring", limit := heartbeat.limits.save, patience=limit)
            self._process.communicate(b"\n")

    def drop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


@contextmanager
def mirroring(workspace: Workspace, *, finishing: bool = True) -> Iterator[Mirror]:
    """Without `finishing`, the rest is left to the exporter, which holds no accelerator."""
    mirror = Mirror(workspace)
    try:
        yield mirror
        if finishing:
            mirror.finish()
    finally:
        mirror.drop()
