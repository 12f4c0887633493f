"""Saves checkpoints. Training waits for a copy to the host's memory, and a thread writes that."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from shunter.training.topology import Topology
from shunter_steps.checkpoint.saved_state import write_blocks
from shunter_steps.core.checksums import hashing
from shunter_steps.models.world import World, patience
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.device_memory import peak_memory
from shunter_steps.trainer.figures import NOTES
from shunter_steps.trainer.publisher import Publisher
from shunter_steps.trainer.session import Attempt, Due, Stopped

_BYTES_PER_FILE = 2**29
Blocks = dict[str, torch.Tensor]


class Saver:
    def __init__(
        self,
        attempt: Attempt,
        own_blocks: Callable[[], Iterable[tuple[str, torch.Tensor]]],
        notes: dict[str, Any],
        world: World,
    ) -> None:
        """`notes` are for summary.json, and cannot be worked out again later."""
        self._attempt, self._own_blocks = attempt, own_blocks
        self._notes, self._world = notes, world
        self._publisher = Publisher(attempt, world.size, patience())
        self._has_room: bool | None = None

    def after(self, step: int) -> None:
        self._publisher.raise_if_failed()
        if not (due := self._attempt.due()):
            return
        self.wait()
        folder = self._attempt.stage(step)
        blocks = dict(self._own_blocks())
        files: Iterable[Blocks] = _copied_by_file(blocks)
        if self._has_room is None:  # asked once: the copy itself raises the peak
            self._has_room = not self._world.largest(int(not _has_room_for(blocks)))
        in_background = due is Due.SAVE and self._has_room
        if in_background:
            files = list(files)
        self._publisher.start(step, partial(self._write, folder, files, in_background))
        if not in_background:
            self.wait()
        if due is Due.STOP:
            raise Stopped
        self._attempt.carry_on()

    def wait(self) -> None:
        self._publisher.wait()

    def _write(self, folder: Path, files: Iterable[Blocks], in_background: bool) -> None:
        if (rank := self._world.rank) == 0:
            (folder / NOTES).write_text(json.dumps(self._notes))
        with hashing(folder, rank) as flush:
            for number, blocks in enumerate(files):
                flush(write_blocks(blocks, folder / f"rank-{rank:05}-{number:03}.safetensors"))
                blocks.clear()
                if not in_background:
                    heartbeat.beat()


def _copied_by_file(blocks: Blocks) -> Iterator[Blocks]:
    file: Blocks = {}
    size = 0
    for key, block in blocks.items():
        if size > _BYTES_PER_FILE:
            yield file
            file, size = {}, 0
        file[key] = block.to("cpu", copy=True)
        size += block.nbytes
    yield file


def _has_room_for(blocks: Blocks) -> bool:
    """If not, training waits while they are copied and written one file at a time."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = psutil.virtual_memory().available / processes
    if limit := Topology.from_environment().memory:
        # The peak, since on a CPU the next step will need its activations again.
        free = min(free, limit / processes - peak_memory(torch.device("cpu")))
    return 1.25 * sum(block.nbytes for block in blocks.values()) + _BYTES_PER_FILE < free
