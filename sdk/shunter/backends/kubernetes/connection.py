"""Requests to the API server with the user's credentials, as plain dictionaries."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import urllib3

from shunter.api.base import Manifest, read_answer
from shunter.api.version import VERSION
from shunter.backends.base import BackendError
from shunter.kubeconfig import ClusterAccess

_PAGE, _CONNECT_SECONDS = 500, 10
_RETRIES = urllib3.Retry(2, backoff_factor=0.2, raise_on_status=False)


class ApiError(BackendError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Connection:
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
        patience: float = 60,
    ) -> urllib3.BaseHTTPResponse:
        target = f"{path}?{urlencode(query)}" if query else path
        response = self._send(method, target, body, patience)
        if response.status == 401 and (fresh := self.access.reloaded()) is not self.access:
            response.drain_conn()
            self.access = fresh
            self._pool = self._new_pool()
            response = self._send(method, target, body, patience)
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
            return read_answer(self.open(method, path, query, body).data)
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None

    def find(self, path: str, absent: tuple[int, ...] = (404,)) -> Manifest | None:
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.code in absent:
                return None
            raise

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


def _message(response: urllib3.BaseHTTPResponse) -> str:
    try:
        return str(json.loads(response.data)["message"])
    except (TypeError, ValueError, KeyError, urllib3.exceptions.HTTPError):
        return f"the cluster answered {response.status} {response.reason}"
