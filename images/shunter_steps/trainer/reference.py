"""The reference model's log-probabilities, computed before training and kept on the volume.

Full DPO and KTO thus need no second model. The files are only a cache: an attempt computes what
they lack from the base weights, in the same batches, before it loads its checkpoint.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from shunter.training.memory import Workload
from shunter_steps.checkpoint.fingerprint import fingerprint_of
from shunter_steps.core.step import log
from shunter_steps.data.store import Example
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.objectives.base import Logprobs, Objective

_ENTRY = np.dtype([("key", "<u8"), ("sum", "<f8")])
_SECONDS_PER_FILE = 30


class KeptReference:
    """The summed log-probability of each of an objective's `fixed_inputs`. All ranks hold all."""

    def __init__(self, objective: Objective, workload: Workload, world: World) -> None:
        self._objective, self._is_writer = objective, world.has_loss and not world.replica
        stored: dict[int, float] = {}
        if self._is_writer:  # one rank reads, as others may see a shared volume later
            of_what = json.dumps([fingerprint_of(objective.workspace, workload), workload.dtype])
            self._directory = (
                objective.workspace.tuning / f"reference-{xxh3_64_hexdigest(of_what.encode())}"
            )
            stored = dict(self._stored())
        self._sums = world.gathered(stored)[0]

    @property
    def is_complete(self) -> bool:
        return not any(self._missing())

    def complete(self, logprobs: Callable[[Sequence[Example]], list[Logprobs]]) -> None:
        """Compute what is missing. `logprobs` must be those of the base weights."""
        log.info("Computing the reference model's log-probabilities")
        unsaved: dict[int, float] = {}
        next_save, batches = time.monotonic() + _SECONDS_PER_FILE, self._objective.order.steps
        for number, batch in enumerate(self._missing(), 1):
            found = zip(map(_key, batch), logprobs(batch), strict=True) if batch else ()
            new = {key: float(values.sum()) for key, values in found}
            self._sums |= new
            unsaved |= new
            if time.monotonic() > next_save:
                self._save(unsaved)
                log.info("The reference is done for %d of %d steps", min(number, batches), batches)
                unsaved, next_save = {}, time.monotonic() + _SECONDS_PER_FILE
        self._save(unsaved)

    def sums(self, batch: Sequence[Example]) -> list[Logprobs]:
        return [np.array([self._sums[_key(example)]]) for example in batch]

    def _missing(self) -> Iterator[list[Example]]:
        objective = self._objective
        steps = map(objective.batch, range(1, objective.order.steps + 1))
        for batch in chain(steps, objective.held_out_batches()):
            heartbeat.beat()
            yield [each for each in objective.fixed_inputs(batch) if _key(each) not in self._sums]

    def _stored(self) -> Iterator[tuple[int, float]]:
        for path in sorted(self._directory.glob("*.bin")):
            if xxh3_64_hexdigest(content := path.read_bytes()) == path.stem:  # or it is damaged
                yield from np.frombuffer(content, _ENTRY).tolist()

    def _save(self, sums: dict[int, float]) -> None:
        if self._is_writer and sums:
            content = np.array(list(sums.items()), _ENTRY).tobytes()
            with suppress(OSError):  # training does not depend on it
                self._directory.mkdir(parents=True, exist_ok=True)
                (self._directory / f"{xxh3_64_hexdigest(content)}.bin").write_bytes(content)


def _key(example: Example) -> int:
    return xxh3_64_intdigest(example.tokens.astype("<u4").tobytes() + example.is_target.tobytes())
