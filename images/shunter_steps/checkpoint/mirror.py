"""The checkpoint mirror: copies of a job's checkpoints at an `s3://` or `file://` URI.

A checkpoint is complete once its record is uploaded. This module runs as a separate process
beside the trainer, so that an outage never delays training. That process uploads the newest and the
best checkpoint, the metrics and the compile cache as they change. A line on its standard input asks
for a last upload.
"""

import os
import re
import select
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM
from shunter.api.names import JOB_VARIABLE
from shunter.protocol.termination import ATTEMPT_VARIABLE, MIRROR_VARIABLE
from shunter_steps.checkpoint.checkpoints import (
    DAMAGED,
    IN_TRANSIT,
    METRICS,
    RECORD,
    Checkpoint,
    Damaged,
    best_checkpoint,
    checkpoint_directories,
    readable_checkpoints,
    surplus,
)
from shunter_steps.core.cache import link_or_copy
from shunter_steps.core.fence import AttemptDirectory, Superseded
from shunter_steps.core.step import StepError, log, run_step
from shunter_steps.core.workspace import Workspace, write_record
from shunter_steps.storage import open_annotated
from shunter_steps.storage.base import RemoteFile, Storage
from shunter_steps.storage.credentials import DOWNLOAD_RETRIES
from shunter_steps.telemetry.heartbeat import heartbeat

# Names the job that owns the mirror, with a copy on that job's PVC. A later job may take over.
OWNER = "mirror.json"
# Marks a checkpoint's directory while it is uploaded or deleted. A directory with neither this
# nor a record is a damaged checkpoint.
INCOMPLETE = "incomplete"
_DIRECTORY = re.compile(rf"({DAMAGED}/)?step-[^/]+/|(?={re.escape(RECORD)}$)")
_POLL_SECONDS, _MAX_PAUSE_SECONDS = 1, 60
# Few retries: the next round tries again, and a trainer that is stopping waits for the last round.
_RETRIES = 2


class Remote:
    """The checkpoint files in a store, by name."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.read, self.write = storage, storage.read, storage.upload
        self._listed: dict[str, RemoteFile] = {}

    def sizes(self) -> dict[str, int]:
        self._listed = self.storage.list()
        return {name: file.size or 0 for name, file in self._listed.items()}

    def download(self, name: str, target: Path) -> None:
        """Fetch a file that `sizes` has listed."""
        if self.storage.is_local:
            link_or_copy(Path(self._listed[name].key), target)
        else:
            self.storage.download(self._listed[name], target)


@contextmanager
def open_remote(uri: str, annotation: str) -> Iterator[Remote]:
    with open_annotated(uri, annotation, DOWNLOAD_RETRIES) as storage:
        yield Remote(storage)


def checkpoint_prefixes(sizes: Mapping[str, int]) -> list[str]:
    """Return the checkpoints' directories with a trailing slash, or "" if the URI names one."""
    return sorted({found[0] for name in sizes if (found := _DIRECTORY.match(name))}, reverse=True)


def uploaded_checkpoints(sizes: Mapping[str, int]) -> list[str]:
    """Return the fully uploaded directories: newest first, and those marked damaged last."""
    held = (prefix for prefix in checkpoint_prefixes(sizes) if not is_incomplete(prefix, sizes))
    return sorted(held, key=lambda prefix: is_marked_damaged(prefix, sizes))


def is_incomplete(prefix: str, sizes: Mapping[str, int]) -> bool:
    return prefix + INCOMPLETE in sizes and prefix + RECORD not in sizes


def is_marked_damaged(prefix: str, sizes: Mapping[str, int]) -> bool:
    """Return whether a checkpoint is marked damaged. S3 cannot rename, so a file marks it there."""
    return prefix.startswith(f"{DAMAGED}/") or prefix + DAMAGED in sizes


def read_checkpoint(remote: Remote, prefix: str, sizes: Mapping[str, int]) -> Checkpoint:
    """Read a checkpoint's record. Raise Damaged if that fails, or if a file has the wrong size."""
    if (record := remote.read(prefix + RECORD)) is None and prefix + RECORD in sizes:
        raise Damaged(f"its {RECORD} is listed but cannot be read; check the permissions")
    checkpoint = Checkpoint.from_record(Path(prefix), record)
    checkpoint.check_sizes(sizes, prefix)
    return checkpoint


def take_ownership(remote: Remote, workspace: Workspace) -> None:
    """Make this job the mirror's owner."""
    remote.storage.create(workspace)
    workspace.checkpoints.mkdir(exist_ok=True)
    owner = workspace.checkpoints / OWNER
    write_record(owner, {"job": os.environ.get(JOB_VARIABLE), "id": uuid.uuid4().hex})
    remote.write(OWNER, owner.read_bytes())


def occupied_error(uri: str) -> StepError:
    fix = f"to resume from them, set {RESUME_FROM} to the same URI, or else choose another"
    return StepError(f"{uri} holds checkpoints already; {fix}")


class Mirror:
    """The process that uploads checkpoints, if the job has `shunter/checkpoints-to`."""

    def __init__(self, workspace: Workspace) -> None:
        self._process = None
        if os.environ.get(MIRROR_VARIABLE):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shunter_steps.checkpoint.mirror"],
                env=os.environ | {"SHUNTER_WORKSPACE": str(workspace.root)},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )

    def finish(self) -> None:
        """Wait for one last round of uploads."""
        if self._process:
            heartbeat.expect("while mirroring", limit := heartbeat.limits.save, grace=limit)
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


def send_latest(workspace: Workspace) -> bool:
    """Update the mirror, and return whether that worked. A failure leaves it usable."""
    if not (uri := os.environ.get(MIRROR_VARIABLE)):
        return True
    try:
        with open_remote(uri, CHECKPOINTS_TO) as remote, remote.storage.limit_retries(_RETRIES):
            sizes = remote.sizes()
            if not (workspace.checkpoints / OWNER).exists():  # annotated after `prepare` ran
                if uploaded_checkpoints(sizes):
                    raise occupied_error(uri)
                take_ownership(remote, workspace)
            _check_ownership(remote, workspace)
            _send_compile_cache(remote, sizes, workspace)
            _send_best(remote, sizes, _send_newest_intact(remote, sizes, workspace), workspace)
            if workspace.metrics.exists():
                lines, newline, _ = workspace.metrics.read_bytes().rpartition(b"\n")
                remote.write(METRICS, lines + newline)
    except (StepError, OSError) as error:
        log.warning("Warning: the mirror is behind: %s", error)
        return False
    return True


def _send_newest_intact(remote: Remote, sizes: dict[str, int], workspace: Workspace) -> int:
    """Returns its step, or 0."""
    for directory in checkpoint_directories(workspace.checkpoints):
        try:
            checkpoint = Checkpoint.skim(directory)
            # Prune only after an upload: a copy that was already there may be damaged.
            if _send_checkpoint(remote, sizes, checkpoint, workspace):
                _prune(remote, sizes, checkpoint, workspace)
            return checkpoint.step
        except Damaged as damage:
            log.warning("Warning: %s is damaged, and is not mirrored: %s", directory.name, damage)
    return 0


def _send_best(remote: Remote, sizes: dict[str, int], sent: int, workspace: Workspace) -> None:
    """Send the best checkpoint too, which a slow mirror may have passed over."""
    best = best_checkpoint(readable_checkpoints(workspace.checkpoints))
    if best and best.step < sent:  # a later one goes in the next round, which also prunes
        try:
            _send_checkpoint(remote, sizes, best, workspace)
        except Damaged as damage:
            log.warning("Warning: step %d is damaged, and is not mirrored: %s", best.step, damage)


def _send_checkpoint(
    remote: Remote, sizes: dict[str, int], checkpoint: Checkpoint, workspace: Workspace
) -> bool:
    """Upload what the mirror lacks of a checkpoint. False if that was nothing."""
    directory = checkpoint.directory
    # With the id, two attempts that saved the same step never mix their files.
    prefix = f"{directory.name}-{checkpoint.record['id']}/"
    if is_marked_damaged(prefix, sizes):  # keep the damaged copy
        prefix = f"{prefix[:-1]}-again/"
    unsent = [name for name, size in checkpoint.files.items() if sizes.get(prefix + name) != size]
    if unsent or prefix + RECORD not in sizes:
        (mark := workspace.checkpoints / IN_TRANSIT).write_text(directory.name)
        try:
            if name := checkpoint.changed_file():
                raise Damaged.in_file(name)
            remote.write(prefix + INCOMPLETE, workspace.checkpoints / OWNER)
            for name in unsent:
                remote.write(prefix + name, directory / name)
            _check_ownership(remote, workspace)
            remote.write(prefix + RECORD, directory / RECORD)
            remote.storage.delete(prefix + INCOMPLETE)
        finally:
            mark.write_text("")
        log.info("Mirrored the checkpoint of step %d", checkpoint.step)
        return True
    return False


def _prune(remote: Remote, sizes: dict[str, int], sent: Checkpoint, workspace: Workspace) -> None:
    """Delete old checkpoints. The best and the damaged stay, beside the number to keep."""
    earlier = [name for name in checkpoint_prefixes(sizes) if "step-" < name < sent.directory.name]
    intact = {name: found for name in earlier if (found := if_intact(remote, name, sizes))}
    unwanted = surplus([sent, *intact.values()], sent.record["keep"])
    old = [name for name, found in intact.items() if found in unwanted]
    half_sent = [directory for directory in earlier if is_incomplete(directory, sizes)]
    for directory in [*old, *half_sent]:
        remote.write(directory + INCOMPLETE, workspace.checkpoints / OWNER)
        first, last = directory + RECORD, directory + INCOMPLETE
        rest = [name for name in sizes if name.startswith(directory) and name not in (first, last)]
        for name in [first, *rest, last]:
            remote.storage.delete(name)


def if_intact(remote: Remote, directory: str, sizes: Mapping[str, int]) -> Checkpoint | None:
    """The checkpoint, if its record and sizes are right and it is not marked damaged."""
    try:
        checkpoint = read_checkpoint(remote, directory, sizes)
    except Damaged:
        return None
    return None if is_marked_damaged(directory, sizes) else checkpoint


def _check_ownership(remote: Remote, workspace: Workspace) -> None:
    """Raise if a later attempt or another job has taken over."""
    if ATTEMPT_VARIABLE in os.environ:
        AttemptDirectory(workspace.checkpoints, int(os.environ[ATTEMPT_VARIABLE])).check()
    if remote.read(OWNER) not in (None, (workspace.checkpoints / OWNER).read_bytes()):
        raise StepError("a later job has taken over this URI; give each job its own")


def _send_compile_cache(remote: Remote, sizes: dict[str, int], workspace: Workspace) -> None:
    for path in workspace.compile_cache.rglob("*"):
        name = path.relative_to(workspace.checkpoints).as_posix()
        if path.is_file() and path.suffix != ".lock" and sizes.get(name) != path.stat().st_size:
            remote.write(name, path)


def main(workspace: Workspace) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sent, pause, next_round = None, _POLL_SECONDS, 0.0
    try:
        while not select.select([sys.stdin], [], [], pause)[0]:
            newest = checkpoint_directories(workspace.checkpoints)[:1]
            if newest == sent and time.monotonic() < next_round:
                continue
            if send_latest(workspace):
                sent, pause = newest, _POLL_SECONDS
                next_round = time.monotonic() + _MAX_PAUSE_SECONDS
            else:
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        if sys.stdin.readline():  # empty if the trainer has died
            send_latest(workspace)
    except Superseded as error:
        log.warning("Mirroring stopped: %s", error)


if __name__ == "__main__":
    run_step(lambda: main(Workspace.from_environment()))
