"""python -m shunter_steps.checkpoint.sending

Sends the newest checkpoint, the metrics and the compile cache to `shunter/checkpoints-to` as they
change. A line on its input asks for a last try.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path

from shunter.api.annotations import CHECKPOINTS_TO
from shunter.protocol.logs import parse_progress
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

_POLL_SECONDS, _LONGEST_PAUSE = 1, 60


def send_latest(workspace: Workspace) -> bool:
    """Whether the mirror is now up to date. If not, it still has what it had."""
    if not (address := os.environ.get(MIRROR_VARIABLE)):
        return True
    try:
        with connected(address, CHECKPOINTS_TO, workspace) as remote:
            sizes = remote.sizes()
            if not (workspace.checkpoints / OWNER).exists():  # the annotation came after `prepare`
                if held_checkpoints(sizes):
                    raise occupied(address)
                claim(remote, workspace)
            _check_turn(remote, workspace)
            changed = {
                name: path
                for name, path in _compile_cache(workspace).items()
                if sizes.get(name) != path.stat().st_size
            }
            remote.upload(changed, [])
            _send_newest_whole(remote, sizes, workspace)
            if workspace.metrics.exists():
                whole_lines = workspace.metrics.read_bytes().rpartition(b"\n")
                remote.write(METRICS, b"".join(whole_lines[:2]))
    except (StepError, OSError) as error:
        log.warning("Warning: the mirror is behind: %s", error)
        return False
    return True


def _send_newest_whole(remote: Remote, sizes: dict[str, int], workspace: Workspace) -> None:
    for folder in checkpoint_folders(workspace.checkpoints):
        try:
            return _send_checkpoint(remote, sizes, Checkpoint.skim(folder), workspace)
        except Damaged as damage:
            log.warning("Warning: %s is damaged, and is not mirrored: %s", folder.name, damage)
    return None


def _send_checkpoint(
    remote: Remote, sizes: dict[str, int], checkpoint: Checkpoint, workspace: Workspace
) -> None:
    folder = checkpoint.folder
    # With the id, two attempts that saved the same step never mix their files.
    prefix = f"{folder.name}-{checkpoint.record['id']}/"
    if is_set_aside(prefix, sizes):  # that copy stays as it is
        prefix = f"{prefix[:-1]}-again/"
    unsent = [name for name, size in checkpoint.files.items() if sizes.get(prefix + name) != size]
    if unsent or prefix + RECORD not in sizes:
        (mark := workspace.checkpoints / IN_TRANSIT).write_text(folder.name)
        try:
            if name := checkpoint.changed_file():
                raise Damaged.in_file(name)
            _mark_incomplete(remote, prefix, workspace)
            remote.upload({prefix + name: folder / name for name in unsent}, [])
            _check_turn(remote, workspace)
            remote.upload({prefix + RECORD: folder / RECORD}, [prefix + INCOMPLETE])
        finally:
            mark.write_text("")
        log.info("Mirrored the checkpoint of step %d", checkpoint.step)
        # Only now: a copy that was there already has not been read, and may be damaged.
        _prune(remote, sizes, checkpoint, workspace)


def _prune(remote: Remote, sizes: dict[str, int], sent: Checkpoint, workspace: Workspace) -> None:
    """One that seems damaged stays, and does not count among those that are kept."""
    earlier = [folder for folder in listed_folders(sizes) if "step-" < folder < sent.folder.name]
    whole = [folder for folder in earlier if _seems_whole(remote, folder, sizes)]
    half_sent = [folder for folder in earlier if is_incomplete(folder, sizes)]
    for folder in [*whole[sent.record["keep"] - 1 :], *half_sent]:
        _mark_incomplete(remote, folder, workspace)
        first, last = folder + RECORD, folder + INCOMPLETE
        rest = [name for name in sizes if name.startswith(folder) and name not in (first, last)]
        remote.upload({}, [first, *rest, last])


def _seems_whole(remote: Remote, folder: str, sizes: dict[str, int]) -> bool:
    try:
        described_at(remote, folder, sizes)
    except Damaged:
        return False
    return not is_set_aside(folder, sizes)


def _mark_incomplete(remote: Remote, folder: str, workspace: Workspace) -> None:
    remote.upload({folder + INCOMPLETE: workspace.checkpoints / OWNER}, [])


def _check_turn(remote: Remote, workspace: Workspace) -> None:
    if ATTEMPT_VARIABLE in os.environ:
        AttemptFolder(workspace.checkpoints, int(os.environ[ATTEMPT_VARIABLE])).check()
    if remote.read(OWNER) not in (None, (workspace.checkpoints / OWNER).read_bytes()):
        raise StepError("a later job has taken this address; give each job its own")


def _compile_cache(workspace: Workspace) -> dict[str, Path]:
    return {
        path.relative_to(workspace.checkpoints).as_posix(): path
        for path in workspace.compile_cache.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


def _keep_sending(workspace: Workspace) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # An upload's progress would pass for the trainer's.
    log.addFilter(lambda record: not parse_progress(record.getMessage()))
    sent, pause, next_round = None, _POLL_SECONDS, 0.0
    while not select.select([sys.stdin], [], [], pause)[0]:
        newest = checkpoint_folders(workspace.checkpoints)[:1]
        if newest == sent and time.monotonic() < next_round:
            continue
        if send_latest(workspace):
            sent, pause, next_round = newest, _POLL_SECONDS, time.monotonic() + _LONGEST_PAUSE
        else:
            pause = min(2 * pause, _LONGEST_PAUSE)
    if sys.stdin.readline():  # and not if the trainer has died
        send_latest(workspace)


def main(workspace: Workspace) -> None:
    try:
        _keep_sending(workspace)
    except Superseded as error:
        log.warning("The mirror stops: %s", error)


if __name__ == "__main__":
    run_step(lambda: main(Workspace.from_environment()))
