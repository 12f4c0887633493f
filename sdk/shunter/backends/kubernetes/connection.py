"""The connection to the API server: JSON requests, pod logs and `exec`."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from shunter.api.base import Manifest
from shunter.api.errors import BackendError
from shunter.api.limits import parse_response
from shunter.api.names import API_VERSION
from shunter.api.version import VERSION
from shunter.kubeconfig import ClusterAccess

_PAGE, _CONNECT_SECONDS = 500, 10
_RETRIES = urllib3.Retry(2, backoff_factor=0.2, raise_on_status=False)


class ApiError(BackendError):
    """An error response from the API server."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    """An HTTP client for the API server that takes and returns plain dictionaries."""

    def __init__(
        self, config_file: str | None = None, context: str | None = None, configuration: Any = None
    ) -> None:
        if configuration is None:
            self.access = ClusterAccess.load(config_file, context)
        else:
            self.access = ClusterAccess.of_configuration(configuration)
        self.namespace = self.access.namespace
        self._proxy_headers = dict(getattr(configuration, "proxy_headers", None) or {})
        self._pool = self._new_pool()

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Manifest | None = None,
        timeout: float = 60,
    ) -> urllib3.BaseHTTPResponse:
        target = f"{path}?{urlencode(query)}" if query else path
        response = self._send(method, target, body, timeout)
        if response.status == 401 and (fresh := self.access.reloaded()) is not self.access:
            response.drain_conn()
            self.access = fresh
            self._pool = self._new_pool()
            response = self._send(method, target, body, timeout)
        if response.status >= 300:
            raise ApiError(response.status, _message(response))
        return response

    def request(
        self,
        method: str,
        path: str,
        body: Manifest | None = None,
        query: Mapping[str, object] | None = None,
    ) -> Manifest:
        try:
            return parse_response(self.open(method, path, query, body).data)
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None

    def find(self, path: str, absent: tuple[int, ...] = (404,)) -> Manifest | None:
        with ignoring(*absent):
            return self.request("GET", path)
        return None

    def items(self, path: str, **selectors: str) -> list[Manifest]:
        found, query = [], {**selectors, "limit": _PAGE}
        while True:
            page = self.request("GET", path, query=query)
            found += page["items"]
            if not page["metadata"].get("continue"):
                return found
            query["continue"] = page["metadata"]["continue"]

    def _send(
        self, method: str, target: str, body: Manifest | None, timeout: float
    ) -> urllib3.BaseHTTPResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind, "User-Agent": f"shunter/{VERSION}"}
        try:
            return self._pool.urlopen(
                method,
                self.access.url + target,
                body=None if body is None else json.dumps(body),
                headers=headers | self.access.headers(),
                preload_content=False,
                retries=_RETRIES,
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=timeout),
            )
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> BackendError:
        way = f" through {self.access.proxy.url}" if self.access.proxy else ""
        cause = getattr(error, "reason", error)
        return BackendError(f"cannot reach the cluster at {self.access.url}{way} ({cause})")

    def _new_pool(self) -> urllib3.PoolManager:
        proxy, tls = self.access.proxy, self.access.tls
        options: dict[str, Any] = {"maxsize": 16}
        if self.access.url.startswith("https:"):
            options |= {"ssl_context": tls, "server_hostname": tls.server_name}
            options |= {} if tls.check_hostname else {"assert_hostname": False}
        if not proxy:
            return urllib3.PoolManager(**options)
        if proxy.scheme == "socks5":
            from urllib3.contrib.socks import SOCKSProxyManager

            url = proxy.url.replace("socks5", "socks5h", 1)
            return SOCKSProxyManager(url, proxy.username, proxy.password, **options)
        headers = proxy.headers | self._proxy_headers
        return urllib3.ProxyManager(
            proxy.url, proxy_headers=headers, proxy_ssl_context=tls, **options
        )


class NamespacedApi:
    """The resources of one namespace, by kind and name."""

    def __init__(self, connection: Connection, namespace: str) -> None:
        self.connection, self.namespace = connection, namespace

    def path(self, kind: str, name: str = "") -> str:
        group = f"/apis/{API_VERSION}" if "Train" in kind else "/api/v1"
        scope = "" if kind.startswith("Cluster") else f"/namespaces/{quote(self.namespace, '')}"
        return f"{group}{scope}/{kind.lower()}s/{quote(name, '')}".rstrip("/")

    def find(self, kind: str, name: str, absent: tuple[int, ...] = (404,)) -> Manifest | None:
        return self.connection.find(self.path(kind, name), absent)

    def items(self, kind: str, **selectors: str) -> list[Manifest]:
        return self.connection.items(self.path(kind), **selectors)

    def create(self, body: Manifest, **query: str) -> Manifest:
        return self.connection.request("POST", self.path(body["kind"]), body, query)

    def patch(self, kind: str, name: str, uid: str, change: Manifest) -> None:
        metadata = change.get("metadata", {}) | {"uid": uid}
        self.connection.request("PATCH", self.path(kind, name), change | {"metadata": metadata})

    def delete(self, kind: str, name: str, uid: str, *, dry: bool = False) -> None:
        options = {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry else []}
        with ignoring(404):
            self.connection.request("DELETE", self.path(kind, name), options)


@contextlib.contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Suppress an ApiError that has one of these HTTP status codes."""
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


def _message(response: urllib3.BaseHTTPResponse) -> str:
    try:
        return str(json.loads(response.data)["message"])
    except (TypeError, ValueError, KeyError, urllib3.exceptions.HTTPError):
        return f"the cluster answered {response.status} {response.reason}"
