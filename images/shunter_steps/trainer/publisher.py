"""A thread that completes a rank's part of a checkpoint, and publishes it once all ranks have."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from shunter_steps.trainer.session import Attempt


class Publisher:
    def __init__(self, attempt: Attempt, ranks: int, timeout: timedelta) -> None:
        self._attempt = attempt
        # The thread's collectives must not come between those of a step.
        self._group = dist.new_group(backend="gloo", timeout=timeout) if ranks > 1 else None
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def start(self, step: int, write: Callable[[], object]) -> None:
        self._pending = self._thread.submit(self._publish, step, write)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self._pending.result()

    def wait(self) -> None:
        self._attempt.expect_a_save()
        if self._pending:
            self._pending.result()

    def _publish(self, step: int, write: Callable[[], object]) -> None:
        trouble = None
        try:
            write()
        except (OSError, SafetensorError) as error:
            trouble = error
        failures = torch.tensor(int(bool(trouble)))
        if self._group:
            dist.all_reduce(failures, group=self._group)
        self._attempt.abandon(step, trouble) if failures else self._attempt.publish(step)
