"""Runs Shunter's operator, in a pod or against $KUBECONFIG."""

import argparse
import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Coroutine
from secrets import token_hex
from typing import Any

from shunter.api.errors import BackendError
from shunter.kubeconfig import ClusterAccess
from shunter_operator import metrics
from shunter_operator.api_server import TROUBLE, ApiError, ApiServer
from shunter_operator.cache import Cache
from shunter_operator.health import serving_health
from shunter_operator.kinds import WATCHED
from shunter_operator.leadership import Leadership, LostLeadership
from shunter_operator.logs import FORMATS, configure_logging
from shunter_operator.progress.endpoint import Endpoint
from shunter_operator.progress.options import add_progress_options, serving_progress
from shunter_operator.reconciler import Reconciler
from shunter_operator.watches import Watches
from shunter_operator.work_queue import WorkQueue

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(prog="shunter-operator", description=__doc__)
    parser.add_argument("--namespace", "-n", help="serve only this namespace")
    parser.add_argument("--lease-namespace", help="work only while holding a Lease there")
    parser.add_argument("--health-port", type=int, help="answer /livez, /healthz and /metrics")
    parser.add_argument("--workers", type=int, default=16, help="jobs reconciled at once (16)")
    parser.add_argument("--log-format", choices=FORMATS, default="text", help="(text)")
    add_progress_options(parser)
    options = parser.parse_args()
    configure_logging(options.log_format)
    try:
        asyncio.run(_run(options))
    except (*TROUBLE, LostLeadership, BackendError) as error:
        if options.log_format == "text":
            sys.exit(f"error: {_explained(error)}")
        log.error("%s", _explained(error))
        sys.exit(1)


def _explained(error: Exception) -> str:
    if isinstance(error, ApiError) and error.code == 404:
        return "the CRDs are missing; kubectl apply --server-side -k manifests/crds"
    return str(error) or repr(error)


async def _run(options: argparse.Namespace) -> None:
    api, stop = ApiServer(ClusterAccess.load()), asyncio.Event()
    identity = f"{socket.gethostname()}-{token_hex(3)}"
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    leadership = options.lease_namespace and Leadership(api, options.lease_namespace, identity)
    try:
        async with (
            serving_health(api, options.health_port),
            serving_progress(api, options) as endpoint,
        ):
            if leadership:
                await _until_first(leadership.acquire(), stop.wait())
            if not stop.is_set():
                holding = [leadership.hold()] if leadership else []
                await _until_first(_operate(api, endpoint, options), stop.wait(), *holding)
    finally:
        if leadership:
            await leadership.release()
        await api.aclose()


async def _operate(api: ApiServer, endpoint: Endpoint | None, options: argparse.Namespace) -> None:
    queue = WorkQueue()
    cache = Cache(queue.add)
    watches = Watches(api, cache, options.namespace)
    # Lists make millions of objects and no cycles. Searching them would take a third of the time.
    gc.disable()
    await watches.list_all()
    gc.enable()
    log.info("ready")
    with metrics.leading(cache):
        await _until_first(
            queue.serve(Reconciler(api, cache, watches, endpoint), options.workers),
            *map(watches.follow, WATCHED),
        )


async def _until_first(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs them all until one ends, and passes on its error."""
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
