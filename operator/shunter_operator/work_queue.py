"""Runs one reconcile per TrainJob at a time, and merges the requests that pile up meanwhile."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from shunter_operator.api_server import TROUBLE
from shunter_operator.cache import JobKey

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 30.0

Work = Callable[[JobKey], Awaitable[float | None]]
"""Returns in how many seconds to run again even if nothing changes."""


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[JobKey] = asyncio.Queue()
        self._wanted: set[JobKey] = set()
        self._running: set[JobKey] = set()
        self._timers: dict[JobKey, asyncio.TimerHandle] = {}
        self._backoff: dict[JobKey, float] = {}

    def add(self, key: JobKey) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    async def serve(self, work: Work, workers: int) -> None:
        await asyncio.gather(*(self._worker(work) for _ in range(workers)))

    async def _worker(self, work: Work) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            self._running.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._attempt(work, key)
            self._running.remove(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # work that needs no request would otherwise starve the watches

    async def _attempt(self, work: Work, key: JobKey) -> float | None:
        try:
            delay = await work(key)
        except Exception as error:
            delay = self._backoff.get(key, _FIRST_RETRY_SECONDS)
            self._backoff[key] = min(2 * delay, _LONGEST_RETRY_SECONDS)
            expected = isinstance(error, TROUBLE)
            log.warning(
                "%s/%s: %r; trying again in %g s", *key, error, delay, exc_info=not expected
            )
        else:
            self._backoff.pop(key, None)
        return delay
