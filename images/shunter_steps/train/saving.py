"""Saves checkpoints. Training waits for a copy to the host's memory, and a thread writes that."""

import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from safetensors import SafetensorError

from shunter.api.layout import Layout
from shunter_steps.device_memory import peak_memory
from shunter_steps.recovery.attempt import Attempt, Due, Stopped
from shunter_steps.recovery.checksums import hashing
from shunter_steps.recovery.heartbeat import heartbeat
from shunter_steps.train.figures import NOTES
from shunter_steps.train.saved_state import own_blocks, write_blocks
from shunter_steps.train.world import World, patience

_BYTES_PER_FILE = 2**29
Blocks = dict[str, torch.Tensor]


class Saver:
    def __init__(
        self,
        attempt: Attempt,
        model: Any,
        optimizer: torch.optim.Optimizer,
        notes: dict[str, Any],
        world: World,
    ) -> None:
        """`notes` are for summary.json, and cannot be worked out again later."""
        self._attempt, self._model, self._optimizer = attempt, model, optimizer
        self._notes, self._world = notes, world
        # The thread's collectives must not come between those of a step.
        self._writers = (
            dist.new_group(backend="gloo", timeout=patience()) if world.size > 1 else None
        )
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._has_room: bool | None = None

    def after(self, step: int) -> None:
        if self._writing and self._writing.done():
            self._writing.result()
        if not (due := self._attempt.due()):
            return
        self.wait()
        folder = self._attempt.stage(step)
        blocks = dict(own_blocks(self._model, self._optimizer, self._world))
        files: Iterable[Blocks] = _copied_by_file(blocks)
        if self._has_room is None:  # asked once: the copy itself raises the peak
            self._has_room = not self._world.largest(int(not _has_room_for(blocks)))
        in_background = due is Due.SAVE and self._has_room
        if in_background:
            files = list(files)
        self._writing = self._thread.submit(self._write, step, folder, files, in_background)
        if not in_background:
            self.wait()
        if due is Due.STOP:
            raise Stopped
        self._attempt.carry_on()

    def wait(self) -> None:
        self._attempt.expect_a_save()
        if self._writing:
            self._writing.result()

    def _write(self, step: int, folder: Path, files: Iterable[Blocks], in_background: bool) -> None:
        rank, trouble = self._world.rank, None
        try:
            if rank == 0:
                (folder / NOTES).write_text(json.dumps(self._notes))
            with hashing(folder, rank) as flush:
                for number, blocks in enumerate(files):
                    flush(write_blocks(blocks, folder / f"rank-{rank:05}-{number:03}.safetensors"))
                    blocks.clear()
                    if not in_background:
                        heartbeat.beat()
        except (OSError, SafetensorError) as error:
            trouble = error
        failures = torch.tensor(int(bool(trouble)))
        if self._writers:
            dist.all_reduce(failures, group=self._writers)
        self._attempt.abandon(step, trouble) if failures else self._attempt.publish(step)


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
    if limit := Layout.from_environment().memory:
        # The peak, since on a CPU the next step will need its activations again.
        free = min(free, limit / processes - peak_memory(torch.device("cpu")))
    return 1.25 * sum(block.nbytes for block in blocks.values()) + _BYTES_PER_FILE < free
