"""The controller: the Lease, the servers and the workers, which run alongside kopf's watches."""

import argparse
import asyncio
import gc
import logging
import socket
from collections.abc import Coroutine
from secrets import token_hex
from typing import Any

from shunter.api.errors import BackendError
from shunter.api.names import API_VERSION
from shunter_operator import metrics
from shunter_operator.api_server import ApiServer
from shunter_operator.cache import Cache
from shunter_operator.health import serving_health
from shunter_operator.leader import LeaderElection
from shunter_operator.observer import Observer, WarningEvents
from shunter_operator.progress.endpoint import Endpoint, serving_progress
from shunter_operator.reconciler import Reconciler
from shunter_operator.watches import Watches
from shunter_operator.work_queue import WorkQueue
from shunter_operator.writer import Writer

log = logging.getLogger(__name__)
_DISCOVERY_SECONDS, _GC_THRESHOLD = 60, 20_000
_INSTALL = "kubectl apply --server-side -k manifests/crds"


class Controller:
    """Runs the operator's own tasks, from kopf's startup handler to its cleanup handler."""

    def __init__(self, api: ApiServer, options: argparse.Namespace) -> None:
        self.api, self._options, self._queue = api, options, WorkQueue()
        self.cache = Cache(self._queue.add)
        self.watches = Watches(api, self.cache, options.namespaces)
        self.is_leader = False
        self.ended = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self.ended.set())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def raise_failure(self) -> None:
        if self._task and self._task.done() and not self._task.cancelled():
            self._task.result()

    async def _run(self) -> None:
        options, identity = self._options, f"{socket.gethostname()}-{token_hex(3)}"
        namespace = options.lease_namespace
        leadership = LeaderElection(self.api, namespace, identity) if namespace else None
        try:
            async with (
                serving_health(self.api, options.health_port),
                serving_progress(self.api, options) as endpoint,
            ):
                if leadership:
                    await leadership.acquire()
                holding = [leadership.hold()] if leadership else []
                await _until_first(self._operate(endpoint), self.watches.until_refused(), *holding)
        finally:
            if leadership:
                await leadership.release()
            await self.api.aclose()

    async def _operate(self, endpoint: Endpoint | None) -> None:
        # kopf would only log a kind that it cannot find, and never watch it.
        if not await self.api.find(f"/apis/{API_VERSION}"):
            raise BackendError(f"the CRDs are missing; {_INSTALL}")
        try:
            await asyncio.wait_for(self.watches.discovered(), _DISCOVERY_SECONDS)
        except TimeoutError:
            raise BackendError(f"a CRD is missing; {_INSTALL}") from None
        # Lists make millions of objects and no cycles, and collecting took a third of their time.
        gc.disable()
        try:
            await self.watches.fill_cache()
        finally:
            gc.enable()
        # Likewise afterwards: most garbage is parsed JSON, which reference counts free.
        gc.set_threshold(_GC_THRESHOLD)
        self.is_leader = True
        log.info("ready")
        events = WarningEvents(self.api, self._queue.add)
        observer = Observer(self.api, self.cache, events)
        writer = Writer(self.api, self.cache, endpoint)
        reconciler = Reconciler(self.cache, self.watches, observer, writer)
        with metrics.leading(self.cache):
            await _until_first(self._queue.serve(reconciler, self._options.workers), events.poll())


async def _until_first(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs the coroutines until one of them ends, and raises its error, if any."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        if not task.cancelled():
            task.result()
