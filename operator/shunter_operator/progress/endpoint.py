"""Answers Kubeflow's reporting protocol over TLS."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from shunter.lifecycle.observed import pod_state
from shunter.protocol.progress import MAX_BODY, Rejected, check_size, read_update, route
from shunter_operator.api_server import TROUBLE, ApiServer
from shunter_operator.kinds import POD, TRAINJOB, is_object_name
from shunter_operator.progress.authority import Authority
from shunter_operator.progress.store import Reporter, Store
from shunter_operator.progress.tokens import Bearer, Tokens

log = logging.getLogger(__name__)
_TRUST_SECONDS, _REPORTS_PER_TRUST = 5, 200
_RELOAD_SECONDS, _RETRY_SECONDS, _BODY_SECONDS = 60, 2, 10


@dataclass
class _Pass:
    """For a pod that was lately seen to belong to its job. It spares the API server two reads."""

    job: Reporter
    reports_left: int = _REPORTS_PER_TRUST


class Endpoint:
    def __init__(self, api: ApiServer, address: str, secret_namespace: str) -> None:
        self._api, self.address = api, address
        self.authority = Authority(api, secret_namespace, urlsplit(address).hostname or "")
        self._tokens, self._store = Tokens(api), Store(api)
        self._passes: dict[tuple[Bearer, str], _Pass] = {}
        self._passes_end = 0.0

    @contextlib.asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator["Endpoint"]:
        application = web.Application(middlewares=[_as_status], client_max_size=MAX_BODY + 1)
        application.router.add_post(route("{namespace}", "{name}"), self._receive)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        loaded = await self._load() or await self._load()  # again, if another replica was first
        await web.TCPSite(runner, port=port, ssl_context=self.authority.context).start()
        reloading = asyncio.create_task(self._keep_loading(loaded))
        try:
            yield self
        finally:
            reloading.cancel()
            await runner.cleanup()
            await self._store.close(seconds=5)

    async def _load(self) -> bool:
        try:
            await self.authority.load()
        except (*TROUBLE, ValueError, OSError) as error:
            log.warning("pods cannot report until the CA is loaded: %r", error)
            return False
        return True

    async def _keep_loading(self, loaded: bool) -> None:
        pause = _RELOAD_SECONDS if loaded else _RETRY_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = _RELOAD_SECONDS if await self._load() else min(2 * pause, _RELOAD_SECONDS)

    async def _receive(self, request: web.Request) -> web.Response:
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        check_size(request.content_length or 0)
        authorization = request.headers.get("Authorization", "")
        bearer = await self._tokens.bearer(authorization, namespace, name)
        job = await self._job_of(bearer, namespace, name)
        async with asyncio.timeout(_BODY_SECONDS):
            body = await request.read()
        self._store.add(job, read_update(body))
        return web.Response(body=body, content_type="application/json")

    async def _job_of(self, bearer: Bearer, namespace: str, name: str) -> Reporter:
        if self._passes_end < time.monotonic():
            self._passes, self._passes_end = {}, time.monotonic() + _TRUST_SECONDS
        if not (known := self._passes.get((bearer, name))):
            known = _Pass(await self._look_up(bearer, namespace, name))
            known = self._passes.setdefault((bearer, name), known)
        if not known.reports_left:
            raise Rejected(429, "this pod reports too often; once in five seconds is enough")
        known.reports_left -= 1
        return known.job

    async def _look_up(self, bearer: Bearer, namespace: str, name: str) -> Reporter:
        """Any pod may ask for any audience, and a name may be used again. A UID is the proof."""
        job = await self._api.find(TRAINJOB.path(namespace, name)) if is_object_name(name) else None
        if not job:
            raise Rejected(404, f'there is no TrainJob "{name}"')
        body = await self._api.find(POD.path(namespace, bearer.name))
        pod = pod_state(body) if body else None
        if not pod or (pod.uid, pod.trainjob_uid) != (bearer.uid, job["metadata"]["uid"]):
            raise Rejected(403, "the token's pod is gone, or is not one of this job's")
        if pod.attempt < job.get("status", {}).get("restarts", 0):
            raise Rejected(403, "the job has restarted since the token's pod began")
        return Reporter(namespace, name, pod.trainjob_uid)


@web.middleware
async def _as_status(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            check_size(MAX_BODY + 1)
            raise
        except web.HTTPException:
            raise Rejected(404, f"POST to {route('NAMESPACE', 'NAME')}") from None
        except (web.RequestPayloadError, ConnectionError):
            raise Rejected(422, "the body did not arrive whole") from None
        except TROUBLE as error:
            log.warning("cannot take a report: %r", error)
            raise Rejected(500, "the operator could not check the report; send it again") from None
    except Rejected as rejection:
        return web.json_response(rejection.status(), status=rejection.code)
