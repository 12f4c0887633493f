"""The work queue of TrainJobs to reconcile."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from shunter_operator import metrics
from shunter_operator.api_server import API_FAILURES
from shunter_operator.cache import JobKey
from shunter_operator.logs import about

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.25, 30.0

Work = Callable[[JobKey], Awaitable[float | None]]
"""Returns in how many seconds to run again even if nothing changes."""


class WorkQueue:
    """Runs one reconcile per TrainJob at a time, merges repeated requests and retries errors."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[JobKey] = asyncio.Queue()
        self._wanted_since: dict[JobKey, float] = {}
        self._running: set[JobKey] = set()
        self._timers: dict[JobKey, asyncio.TimerHandle] = {}
        self._backoff: dict[JobKey, float] = {}
        metrics.QUEUE_DEPTH.set_function(self._ready.qsize)
        metrics.BUSY_WORKERS.set_function(lambda: len(self._running))

    def add(self, key: JobKey) -> None:
        if key not in self._wanted_since:
            self._wanted_since[key] = time.monotonic()
            if key not in self._running:
                self._ready.put_nowait(key)

    async def serve(self, work: Work, workers: int) -> None:
        await asyncio.gather(*(self._worker(work) for _ in range(workers)))

    async def _worker(self, work: Work) -> None:
        while True:
            key = await self._ready.get()
            metrics.QUEUE_WAIT.observe(time.monotonic() - self._wanted_since.pop(key))
            self._running.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._attempt(work, key)
            self._running.remove(key)
            if key in self._wanted_since:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # work that needs no request would otherwise starve the watches

    async def _attempt(self, work: Work, key: JobKey) -> float | None:
        try:
            with metrics.RECONCILE_TIME.time():
                delay = await work(key)
        except Exception as error:
            delay = self._backoff.get(key, _FIRST_RETRY_SECONDS)
            self._backoff[key] = min(2 * delay, _MAX_RETRY_SECONDS)
            expected = isinstance(error, API_FAILURES)
            (metrics.API_ERRORS if expected else metrics.INTERNAL_ERRORS).inc()
            line = "%s/%s: %r; trying again in %g s"
            log.warning(line, *key, error, delay, exc_info=not expected, extra=about(key))
        else:
            self._backoff.pop(key, None)
        return delay
