"""The operator's own requests. They take and give dictionaries, which are cheaper than models."""

import contextlib
import json
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

import aiohttp
from kubernetes import client, config
from yarl import URL

from shunter.api.model import Manifest
from shunter.api.nesting import read_answer

_PAGE = 500
_WATCH_SECONDS, _LONGEST_LINE = 60, 16 * 2**20
# The server ends each watch itself, so one that is silent for longer is dead.
_WATCH_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=_WATCH_SECONDS + 10)


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


TROUBLE = (ApiError, aiohttp.ClientError, TimeoutError)


def load_credentials(kubeconfig: str | None = None) -> Any:
    credentials = client.Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or os.environ.get("KUBECONFIG")):
        config.load_incluster_config(credentials)
    else:
        config.load_kube_config(kubeconfig, client_configuration=credentials, persist_config=False)
    return credentials


class ApiServer:
    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials
        context = ssl.create_default_context(cafile=credentials.ssl_ca_cert)
        if not credentials.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if credentials.cert_file:
            context.load_cert_chain(credentials.cert_file, credentials.key_file)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=context),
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
        headers = {"Content-Type": content_type}
        # Asked each time, because the client renews a token that has been rotated.
        if header := self._credentials.auth_settings().get("BearerToken", {}).get("value"):
            headers["Authorization"] = header
        url = URL(self._credentials.host.rstrip("/") + path, encoded=True).with_query(query)
        async with self._session.request(method, url, headers=headers, **options) as response:
            if not response.ok:
                message = _message(await response.read())
                raise ApiError(response.status, message or f"status {response.status}")
            yield response


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return ""
