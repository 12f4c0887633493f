"""Serves /healthz and /metrics, on the leader and on standby replicas."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from shunter_operator import metrics
from shunter_operator.api_server import API_FAILURES, ApiError, ApiServer

_PERIOD_SECONDS, _TIMEOUT_SECONDS = 2, 10
_FORBIDDEN_OR_BUSY = (403, 429)  # either way the server is up and has authenticated us


async def _problem_with(api: ApiServer) -> str | None:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await api.send("GET", "/readyz")
    except ApiError as error:
        return None if error.code in _FORBIDDEN_OR_BUSY else f"answers {error.code}"
    except (*API_FAILURES, OSError):
        return "cannot be reached"
    return None


@contextlib.asynccontextmanager
async def serving_health(api: ApiServer, port: int | None) -> AsyncIterator[None]:
    if not port:
        yield
        return
    problem: str | None = "has not answered yet"

    async def poll() -> None:  # so that a probe causes no request, and never waits
        nonlocal problem
        while True:
            problem = await _problem_with(api)
            await asyncio.sleep(_PERIOD_SECONDS)

    async def healthy(request: web.Request) -> web.Response:
        if problem:
            return web.Response(status=503, text=f"the API server {problem}\n")
        return web.Response(text="ok\n")

    async def measured(request: web.Request) -> web.Response:
        page = generate_latest(metrics.REGISTRY)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    application = web.Application()
    application.add_routes([web.get("/healthz", healthy), web.get("/metrics", measured)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=port).start()
    checking = asyncio.create_task(poll())
    try:
        yield
    finally:
        checking.cancel()
        await runner.cleanup()
