"""The checkpoint manager, which selects, adds and prunes the checkpoints on the volume."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from shunter.api.annotations import RESUME_FROM
from shunter.protocol.termination import COMMAND_VARIABLE, MIRROR_VARIABLE
from shunter_steps.checkpoint.checkpoints import (
    DAMAGED,
    IN_TRANSIT,
    Checkpoint,
    Damaged,
    best_checkpoint,
    checkpoint_directories,
    checkpoint_name,
    describe_damage,
    readable_checkpoints,
    seal,
    surplus,
)
from shunter_steps.core.fence import AttemptDirectory
from shunter_steps.core.step import StepError, log


class Peers(Protocol):
    """This rank, and the collectives that checkpointing needs."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def largest(self, value: int) -> int:
        """The largest of all ranks' values."""

    def barrier(self) -> None: ...


@dataclass(frozen=True)
class CheckpointManager:
    """The checkpoints under `root`. Every rank calls `newest_whole`, and rank 0 all the rest."""

    root: Path
    own: AttemptDirectory

    def newest_whole(self, peers: Peers, last_saved: int | None = None) -> Checkpoint | None:
        """The newest valid checkpoint, or None if there never was one. Ranks share the check."""
        candidates = checkpoint_directories(self.root) if peers.rank == 0 else []
        damage: dict[Path, Damaged] = {}
        while step := peers.largest(self._next_step(candidates, damage)):
            checkpoint = Checkpoint.described_in(self.root / checkpoint_name(step))
            names = [None, *checkpoint.files]
            changed = names.index(checkpoint.changed_file(peers.rank, peers.size))
            if name := names[peers.largest(changed)]:
                damage[checkpoint.directory] = Damaged.in_file(name)
                continue
            for directory, cause in damage.items() if peers.rank == 0 else ():
                self.set_aside(directory, cause)
            return checkpoint
        if last_saved:
            damage.setdefault(self.root / checkpoint_name(last_saved), Damaged("it is missing"))
        if peers.rank == 0:
            self._refuse_to_start_over(damage)
        return None

    def _next_step(self, candidates: list[Path], damage: dict[Path, Damaged]) -> int:
        for directory in (directory for directory in candidates if directory not in damage):
            try:
                step = Checkpoint.skim(directory).step
                if directory.name != (name := checkpoint_name(step)):
                    raise Damaged(f"it holds step {step}, so its name must be {name}")
                return step
            except Damaged as cause:
                damage[directory] = cause
        return 0

    def _refuse_to_start_over(self, damage: Mapping[Path, Damaged]) -> None:
        """Fail if checkpoints are damaged. They stay in place, so that the user can repair them."""
        causes = [f"{directory.name}: {cause}" for directory, cause in damage.items()]
        for directory in checkpoint_directories(self.root / DAMAGED):
            causes.append(f"{DAMAGED}/{directory.name} was set aside")
        if not causes:
            return
        command = os.environ.get(COMMAND_VARIABLE, "shunter resume")
        has_mirror = os.environ.get(MIRROR_VARIABLE)
        instead = f"with {RESUME_FROM} at the mirror" if has_mirror else "from step 1"
        raise StepError(
            f"the checkpoints {describe_damage(causes)}. "
            f"Put the files back in {self.root} and run {command}, or start a new job {instead}"
        )

    def set_aside(self, directory: Path, cause: object) -> None:
        place = self.own.move_into(directory, DAMAGED)
        log.warning("Warning: %s is damaged: %s. It was moved to %s", directory.name, cause, place)

    def add(self, staged: Path, fields: Mapping[str, Any], keep: int) -> int:
        """Publish a checkpoint, and prune the older ones. Returns its size in bytes."""
        size = seal(staged, {**fields, "keep": keep})
        if (target := self.root / staged.name).exists():
            self.set_aside(target, "it was not there when this attempt began")
        self.own.publish(staged, target)
        in_transit = self._in_transit()
        earlier = [path for path in checkpoint_directories(self.root) if path < target]
        valid = [path for path in earlier if self._passes(Checkpoint.skim, path)]
        for old in surplus([Checkpoint.described_in(path) for path in [target, *valid]], keep):
            if old.directory.name != in_transit:
                self.own.discard(old.directory)
        return size

    def best(self) -> Checkpoint | None:
        return best_checkpoint(readable_checkpoints(self.root))

    def make_room(self, size: float) -> bool:
        """Delete all but the newest valid checkpoint and the best, until `size` bytes are free."""
        if self._has_room(size):
            return True
        directories = checkpoint_directories(self.root)
        while len(directories) > 1 and not self._passes(Checkpoint.open, directories[0]):
            del directories[0]
        best, in_transit = self.best(), self._in_transit()
        for directory in sorted(directories[1:], key=lambda each: (each.name == in_transit, each)):
            if best and directory == best.directory:
                continue
            if not self._has_room(size) and self._passes(Checkpoint.skim, directory):
                log.warning("Warning: low disk space: deleting checkpoint %s", directory.name)
                self.own.discard(directory)
        return self._has_room(size)

    def _in_transit(self) -> str | None:
        """The name of the checkpoint that is being sent to the mirror."""
        mark = self.root / IN_TRANSIT
        return mark.read_text() if mark.exists() else None

    def _passes(self, check: Callable[[Path], Checkpoint], directory: Path) -> bool:
        """True if the checkpoint passes the check. One that fails is moved to `damaged`."""
        try:
            check(directory)
        except Damaged as cause:
            self.set_aside(directory, cause)
            return False
        return True

    def _has_room(self, size: float) -> bool:
        usage = shutil.disk_usage(self.root)
        return usage.free >= size or not usage.total  # some file systems report no size
