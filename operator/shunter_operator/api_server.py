"""The operator's own requests. They take and give dictionaries, which are cheaper than models."""

import json
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
from kubernetes import client, config
from yarl import URL

from shunter.api.model import Manifest

_PAGE = 500


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


TROUBLE = (ApiError, aiohttp.ClientError, TimeoutError)


def load_credentials() -> Any:
    credentials = client.Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
        config.load_incluster_config(credentials)
    else:
        config.load_kube_config(client_configuration=credentials, persist_config=False)
    return credentials


def authorization(credentials: Any) -> str | None:
    """Asked each time, because the client renews a token that has been rotated."""
    header: str | None = credentials.auth_settings().get("BearerToken", {}).get("value")
    return header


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
            headers={"User-Agent": "shunter-operator"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(
        self,
        method: str,
        path: str,
        body: Manifest | None = None,
        query: Mapping[str, str | int] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        headers = {"Content-Type": content_type}
        if header := authorization(self._credentials):
            headers["Authorization"] = header
        url = URL(self._credentials.host.rstrip("/") + path, encoded=True).with_query(query)
        data = None if body is None else json.dumps(body)
        async with self._session.request(method, url, data=data, headers=headers) as response:
            content = await response.read()
        if not response.ok:
            raise ApiError(response.status, _message(content) or f"status {response.status}")
        return content

    async def request(
        self, method: str, path: str, body: Manifest | None = None, **query: str
    ) -> Manifest:
        answer: Manifest = json.loads(await self.send(method, path, body, query))
        return answer

    async def patch(self, path: str, changes: Manifest) -> Manifest:
        kind = "application/merge-patch+json"
        answer: Manifest = json.loads(await self.send("PATCH", path, changes, content_type=kind))
        return answer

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


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return ""
