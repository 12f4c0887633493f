"""The HTTP session that kopf lists and watches with. It makes up for four things that kopf lacks.

kopf does not say when a list is complete or what has vanished since the last one. It knows neither
a kubeconfig's TLS server name nor a renewed token. It stops at a 5xx or an unlucky 404, as from a
restarting API server. And one deeply nested object ends it with a RecursionError.
"""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from shunter.api.base import Manifest, read_answer, shallow
from shunter_operator.api_server import ApiError, ApiServer
from shunter_operator.kinds import Kind
from shunter_operator.watches import Watches

log = logging.getLogger(__name__)
# A server that is starting says these too, so they are believed only after about a minute.
_REFUSALS, _MOST_REFUSALS = (401, 403, 404), 24
_EXPIRED, _PAGE_SECONDS, _LONGEST_LINE = 410, 30, 16 * 2**20


class _Response(aiohttp.ClientResponse):
    page: Manifest | None = None

    async def json(self, **options: Any) -> Any:
        return self.page or await super().json(**options)


class _WatchStream:
    """A watch's content, line by line, without what would stop kopf."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        while (line := await self._content.readline(max_line_length=_LONGEST_LINE))[-1:] == b"\n":
            if line.startswith(b'{"type":"ERROR"'):
                status = json.loads(line)["object"]
                if status["code"] != _EXPIRED:
                    log.warning("a watch has failed: %s", status.get("message"))
                    await asyncio.sleep(1)
                    return
            yield shallow(line)


def kopf_session(api: ApiServer, watches: Watches) -> aiohttp.ClientSession:
    refusals: Counter[Kind] = Counter()

    async def checked(
        kind: Kind, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        response = await send(request)
        refusals[kind] = refusals[kind] + 1 if response.status in _REFUSALS else 0
        if response.ok:
            return response
        error = await ApiError.of(response)
        if refusals[kind] >= _MOST_REFUSALS:
            watches.give_up(error)  # kopf hangs on its way out if one of its watchers raises
        raise aiohttp.ClientConnectionError(str(error))  # which kopf retries for ever

    async def follow(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        query = request.url.query
        if not (kind := watches.kind_at(request.url.path)):
            async with asyncio.timeout(_PAGE_SECONDS):
                return await send(request)
        if "watch" in query:
            response = await checked(kind, request, send)
            response.content = _WatchStream(response.content)  # type: ignore[assignment]
            return response
        if "continue" not in query:
            await watches.begin_list(kind)
        async with asyncio.timeout(_PAGE_SECONDS):
            response = await checked(kind, request, send)
            page = read_answer(await response.read())
        await watches.take_page(kind, page)
        assert isinstance(response, _Response)
        response.page = page | {"items": []}  # or kopf would start a task for each item
        return response

    return api.session(follow, response_class=_Response)
