"""The operator's own requests. They take and give dictionaries, which are cheaper than models."""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Mapping
from functools import partial
from typing import Any

import aiohttp
from yarl import URL

from shunter.api.errors import BackendError
from shunter.api.model import Manifest
from shunter.api.nesting import read_answer
from shunter.kubeconfig import ClusterAccess

_PAGE = 500
_WATCH_SECONDS, _LONGEST_LINE = 60, 16 * 2**20
# The server ends each watch itself, so one that is silent for longer is dead.
_WATCH_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=_WATCH_SECONDS + 10)


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


TROUBLE = (ApiError, aiohttp.ClientError, TimeoutError)


class ApiServer:
    def __init__(self, access: ClusterAccess) -> None:
        self._access, self._route = access, dict[str, Any]()
        self._failures: tuple[type[Exception], ...] = (aiohttp.ClientResponseError, BackendError)
        connector, proxy = None, access.proxy
        if proxy and proxy.scheme == "socks5":
            import aiohttp_socks as socks

            login = {"username": proxy.username, "password": proxy.password}
            connector = socks.ProxyConnector(proxy.host, proxy.port, rdns=True, **login)
            self._failures += (
                socks.ProxyError,
                socks.ProxyConnectionError,
                socks.ProxyTimeoutError,
            )
        elif proxy:
            self._route = {"proxy": proxy.url, "proxy_headers": proxy.headers}
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=30, sock_connect=5),
            # Compressing a list costs the API server more than sending it.
            headers={"User-Agent": "shunter-operator", "Accept-Encoding": "identity"},
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(
        self,
        method: str,
        path: str,
        body: Manifest | None = None,
        query: Mapping[str, str | int] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        data = None if body is None else json.dumps(body)
        async with self._open(method, path, query, content_type, data=data) as response:
            return await response.read()

    async def request(
        self, method: str, path: str, body: Manifest | None = None, **query: str
    ) -> Manifest:
        return read_answer(await self.send(method, path, body, query))

    async def patch(self, path: str, changes: Manifest) -> Manifest:
        kind = "application/merge-patch+json"
        return read_answer(await self.send("PATCH", path, changes, content_type=kind))

    async def find(self, path: str) -> Manifest | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def pages(self, path: str, labels: str, fields: str) -> AsyncIterator[Manifest]:
        query = {"limit": str(_PAGE), "labelSelector": labels, "fieldSelector": fields}
        while True:
            page = await self.request("GET", path, None, **query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def changes(
        self, path: str, version: str, labels: str = "", fields: str = ""
    ) -> AsyncIterator[tuple[str, Manifest]]:
        """Those after `version`, and bookmarks, for a minute. Error 410 says that some are lost."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        query |= {"labelSelector": labels, "fieldSelector": fields}
        query["timeoutSeconds"] = str(_WATCH_SECONDS)
        async with self._open("GET", path, query, timeout=_WATCH_TIMEOUT) as response:
            read = partial(response.content.readline, max_line_length=_LONGEST_LINE)
            while (line := await read()).endswith(b"\n"):
                event = read_answer(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"].get("message", ""))
                yield event["type"], event["object"]

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str | int] | None,
        content_type: str = "application/json",
        **options: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        def send() -> Awaitable[aiohttp.ClientResponse]:
            url = URL(self._access.url + path, encoded=True).with_query(query)
            headers = {"Content-Type": content_type, **self._access.headers()}
            route = {"ssl": self._access.tls, **self._route}
            return self._session.request(method, url, headers=headers, **route, **options)

        try:
            used, response = self._access, await send()
            if response.status == 401:
                self._access = self._access.reloaded()
                if self._access is not used:
                    response.release()
                    response = await send()
        except self._failures as error:
            # Only its text, since a ClientResponseError's repr shows the request's credentials.
            raise aiohttp.ClientConnectionError(str(error)) from None
        async with response:
            if not response.ok:
                message = _message(await response.read())
                raise ApiError(response.status, message or f"status {response.status}")
            yield response


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return ""
