"""Uploads the newest checkpoint, the metrics and the compile cache to `shunter/checkpoints-to`.

It runs beside the trainer, as they change. A line on its standard input asks for a last upload.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path

from shunter.api.annotations import CHECKPOINTS_TO
from shunter.protocol.termination import ATTEMPT_VARIABLE, MIRROR_VARIABLE
from shunter_steps.checkpoint.checkpoints import (
    IN_TRANSIT,
    METRICS,
    RECORD,
    Checkpoint,
    Damaged,
    checkpoint_folders,
)
from shunter_steps.checkpoint.remote import (
    INCOMPLETE,
    OWNER,
    Remote,
    claim,
    connected,
    described_at,
    held_checkpoints,
    is_incomplete,
    is_set_aside,
    listed_folders,
    occupied,
)
from shunter_steps.core.fence import AttemptFolder, Superseded
from shunter_steps.core.step import StepError, log, run_step
from shunter_steps.core.workspace import Workspace

_POLL_SECONDS, _MAX_PAUSE_SECONDS = 1, 60
# Few, since the next round tries again, and a trainer that is stopping waits for the last.
_RETRIES = 2


def send_latest(workspace: Workspace) -> bool:
    """Update the mirror, and return whether that worked. A failure leaves it usable."""
    if not (uri := os.environ.get(MIRROR_VARIABLE)):
        return True
    try:
        with (
            connected(uri, CHECKPOINTS_TO, workspace) as remote,
            remote.storage.limit_retries(_RETRIES),
        ):
            sizes = remote.sizes()
            if not (workspace.checkpoints / OWNER).exists():  # annotated after `prepare` ran
                if held_checkpoints(sizes):
                    raise occupied(uri)
                claim(remote, workspace)
            _check_ownership(remote, workspace)
            changed = {
                name: path
                for name, path in _compile_cache(workspace).items()
                if sizes.get(name) != path.stat().st_size
            }
            remote.upload(changed, [])
            _send_newest_intact(remote, sizes, workspace)
            if workspace.metrics.exists():
                lines, newline, _ = workspace.metrics.read_bytes().rpartition(b"\n")
                remote.write(METRICS, lines + newline)
    except (StepError, OSError) as error:
        log.warning("Warning: the mirror is behind: %s", error)
        return False
    return True


def _send_newest_intact(remote: Remote, sizes: dict[str, int], workspace: Workspace) -> None:
    for directory in checkpoint_folders(workspace.checkpoints):
        try:
            return _send_checkpoint(remote, sizes, Checkpoint.skim(directory), workspace)
        except Damaged as damage:
            log.warning("Warning: %s is damaged, and is not mirrored: %s", directory.name, damage)
    return None


def _send_checkpoint(
    remote: Remote, sizes: dict[str, int], checkpoint: Checkpoint, workspace: Workspace
) -> None:
    directory = checkpoint.folder
    # With the id, two attempts that saved the same step never mix their files.
    prefix = f"{directory.name}-{checkpoint.record['id']}/"
    if is_set_aside(prefix, sizes):  # keep the damaged copy
        prefix = f"{prefix[:-1]}-again/"
    unsent = [name for name, size in checkpoint.files.items() if sizes.get(prefix + name) != size]
    if unsent or prefix + RECORD not in sizes:
        (mark := workspace.checkpoints / IN_TRANSIT).write_text(directory.name)
        try:
            if name := checkpoint.changed_file():
                raise Damaged.in_file(name)
            remote.write(prefix + INCOMPLETE, workspace.checkpoints / OWNER)
            remote.upload({prefix + name: directory / name for name in unsent}, [])
            _check_ownership(remote, workspace)
            remote.upload({prefix + RECORD: directory / RECORD}, [prefix + INCOMPLETE])
        finally:
            mark.write_text("")
        log.info("Mirrored the checkpoint of step %d", checkpoint.step)
        # Prune only after an upload: a copy that was already there may be damaged.
        _prune(remote, sizes, checkpoint, workspace)


def _prune(remote: Remote, sizes: dict[str, int], sent: Checkpoint, workspace: Workspace) -> None:
    """Delete old checkpoints. Damaged ones stay, and do not count toward the number to keep."""
    earlier = [
        directory for directory in listed_folders(sizes) if "step-" < directory < sent.folder.name
    ]
    intact = [directory for directory in earlier if _seems_intact(remote, directory, sizes)]
    half_sent = [directory for directory in earlier if is_incomplete(directory, sizes)]
    for directory in [*intact[sent.record["keep"] - 1 :], *half_sent]:
        remote.write(directory + INCOMPLETE, workspace.checkpoints / OWNER)
        first, last = directory + RECORD, directory + INCOMPLETE
        rest = [name for name in sizes if name.startswith(directory) and name not in (first, last)]
        remote.upload({}, [first, *rest, last])


def _seems_intact(remote: Remote, directory: str, sizes: dict[str, int]) -> bool:
    try:
        described_at(remote, directory, sizes)
    except Damaged:
        return False
    return not is_set_aside(directory, sizes)


def _check_ownership(remote: Remote, workspace: Workspace) -> None:
    """Raise if a later attempt or another job has taken over."""
    if ATTEMPT_VARIABLE in os.environ:
        AttemptFolder(workspace.checkpoints, int(os.environ[ATTEMPT_VARIABLE])).check()
    if remote.read(OWNER) not in (None, (workspace.checkpoints / OWNER).read_bytes()):
        raise StepError("a later job has taken over this URI; give each job its own")


def _compile_cache(workspace: Workspace) -> dict[str, Path]:
    return {
        path.relative_to(workspace.checkpoints).as_posix(): path
        for path in workspace.compile_cache.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


def _keep_sending(workspace: Workspace) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sent, pause, next_round = None, _POLL_SECONDS, 0.0
    while not select.select([sys.stdin], [], [], pause)[0]:
        newest = checkpoint_folders(workspace.checkpoints)[:1]
        if newest == sent and time.monotonic() < next_round:
            continue
        if send_latest(workspace):
            sent, pause, next_round = newest, _POLL_SECONDS, time.monotonic() + _MAX_PAUSE_SECONDS
        else:
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
    if sys.stdin.readline():  # empty if the trainer has died
        send_latest(workspace)


def main(workspace: Workspace) -> None:
    try:
        _keep_sending(workspace)
    except Superseded as error:
        log.warning("Mirroring stopped: %s", error)


if __name__ == "__main__":
    run_step(lambda: main(Workspace.from_environment()))
