"""The checkpoint manager: it chooses among the published checkpoints, adds to them and prunes."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunter.api.annotations import RESUME_FROM
from shunter.protocol.termination import COMMAND_VARIABLE, MIRROR_VARIABLE
from shunter_steps.checkpoint.checkpoints import (
    DAMAGED,
    IN_TRANSIT,
    Checkpoint,
    Damaged,
    checkpoint_folders,
    folder_name,
    seal,
)
from shunter_steps.core.fence import AttemptFolder
from shunter_steps.core.step import StepError, log

_CAUSES_SHOWN = 2


@dataclass(frozen=True)
class Peers:
    """This rank among those that make the attempt."""

    rank: int
    size: int
    largest: Callable[[int], int]
    """A collective: the largest of the ranks' values."""

    def barrier(self) -> None:
        self.largest(0)


@dataclass(frozen=True)
class CheckpointManager:
    """Every rank calls `newest_whole`, and only the first one the rest."""

    root: Path
    own: AttemptFolder

    def newest_whole(self, peers: Peers, last_saved: int | None = None) -> Checkpoint | None:
        """None only if the run has never had a checkpoint. The ranks share the reading."""
        candidates = checkpoint_folders(self.root) if peers.rank == 0 else []
        damage: dict[Path, Damaged] = {}
        while step := peers.largest(self._next_step(candidates, damage)):
            checkpoint = Checkpoint.described_in(self.root / folder_name(step))
            names = [None, *checkpoint.files]
            changed = names.index(checkpoint.changed_file(peers.rank, peers.size))
            if name := names[peers.largest(changed)]:
                damage[checkpoint.folder] = Damaged.in_file(name)
                continue
            for folder, cause in damage.items() if peers.rank == 0 else ():
                self.set_aside(folder, cause)
            return checkpoint
        if last_saved:
            damage.setdefault(self.root / folder_name(last_saved), Damaged("it is missing"))
        if peers.rank == 0:
            self._refuse_to_start_over(damage)
        return None

    def _next_step(self, candidates: list[Path], damage: dict[Path, Damaged]) -> int:
        for folder in (folder for folder in candidates if folder not in damage):
            try:
                if folder.name != folder_name(step := Checkpoint.skim(folder).step):
                    raise Damaged(f"it is of step {step}, so its name must be {folder_name(step)}")
                return step
            except Damaged as cause:
                damage[folder] = cause
        return 0

    def _refuse_to_start_over(self, damage: Mapping[Path, Damaged]) -> None:
        """They stay where they are, so that the next attempt finds them once they are whole."""
        causes = [f"{folder.name}: {cause}" for folder, cause in damage.items()]
        causes += [
            f"{DAMAGED}/{f.name} was set aside" for f in checkpoint_folders(self.root / DAMAGED)
        ]
        if not causes:
            return
        command = os.environ.get(COMMAND_VARIABLE, "shunter resume")
        has_mirror = os.environ.get(MIRROR_VARIABLE)
        instead = f"with {RESUME_FROM} at the mirror" if has_mirror else "from step 1"
        raise StepError(
            f"the checkpoints are damaged ({'; '.join(causes[:_CAUSES_SHOWN])}). None was deleted. "
            f"Put the files back in {self.root} and run {command}, or start a new job {instead}"
        )

    def set_aside(self, folder: Path, cause: object) -> None:
        place = self.own.move_into(folder, DAMAGED)
        log.warning("Warning: %s is damaged: %s. It was moved to %s", folder.name, cause, place)

    def add(self, staged: Path, fields: Mapping[str, Any], keep: int) -> None:
        seal(staged, {**fields, "keep": keep})
        if (target := self.root / staged.name).exists():
            self.set_aside(target, "it was not there when this attempt began")
        self.own.publish(staged, target)
        mark = self.root / IN_TRANSIT
        in_transit = mark.read_text() if mark.exists() else None
        earlier = [folder for folder in checkpoint_folders(self.root) if folder < target]
        for folder in [f for f in earlier if self._passes(Checkpoint.skim, f)][keep - 1 :]:
            if folder.name != in_transit:
                self.own.discard(folder)

    def make_room(self, size: float) -> bool:
        """Deletes the oldest first, and never the newest whole one. Returns if there is room."""
        if self._has_room(size):
            return True
        folders = checkpoint_folders(self.root)
        while len(folders) > 1 and not self._passes(Checkpoint.open, folders[0]):
            del folders[0]
        for folder in reversed(folders[1:]):
            if not self._has_room(size) and self._passes(Checkpoint.skim, folder):
                log.warning("Warning: low disk space: deleting checkpoint %s", folder.name)
                self.own.discard(folder)
        return self._has_room(size)

    def _passes(self, check: Callable[[Path], Checkpoint], folder: Path) -> bool:
        """Whether the checkpoint passes the check. One that fails is set aside."""
        try:
            check(folder)
        except Damaged as cause:
            self.set_aside(folder, cause)
            return False
        return True

    def _has_room(self, size: float) -> bool:
        usage = shutil.disk_usage(self.root)
        return usage.free >= size or not usage.total  # some file systems do not tell
