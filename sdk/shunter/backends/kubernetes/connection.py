"""Requests to the API server with the user's credentials, as plain dictionaries."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from shunter.api.model import Manifest
from shunter.api.nesting import read_answer
from shunter.backends.base import BackendError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PAGE = 500


class ApiError(BackendError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    def __init__(
        self, config_file: str | None = None, context: str | None = None, configuration: Any = None
    ) -> None:
        self.namespace = "default"
        if configuration is None:
            configuration = client.Configuration()
            configuration.retries = urllib3.Retry(2, backoff_factor=0.2)
            self._load(configuration, config_file or os.environ.get("KUBECONFIG"), context)
        self.configuration, self._client = configuration, client.ApiClient(configuration)

    def _load(self, configuration: Any, files: str | None, context: str | None) -> None:
        try:
            if not files and not context and _OWN_NAMESPACE.exists():
                config.load_incluster_config(configuration)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
                return
            config.load_kube_config(files, context, configuration, persist_config=False)
            contexts, current = config.list_kube_config_contexts(files)
        except config.ConfigException as error:
            raise BackendError(f"no cluster is configured ({error}); set KUBECONFIG") from None
        except yaml.YAMLError:
            raise BackendError("the kubeconfig is not valid YAML; correct it") from None
        chosen = next((entry for entry in contexts if entry["name"] == context), current)
        self.namespace = chosen["context"].get("namespace", self.namespace)

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Manifest | None = None,
        patience: float = 60,
    ) -> urllib3.BaseHTTPResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response: urllib3.BaseHTTPResponse = self._client.call_api(
                path,
                method,
                query_params=list((query or {}).items()),
                header_params={"Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=(10, patience),
            )
        except client.ApiException as error:
            raise ApiError(error.status, _message(error)) from None
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            host = self.configuration.host
            raise BackendError(f"cannot reach the cluster at {host} ({cause})") from None
        return response

    def request(
        self,
        method: str,
        path: str,
        body: Manifest | None = None,
        query: Mapping[str, object] | None = None,
    ) -> Manifest:
        return read_answer(self.open(method, path, query, body).data)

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


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):
        return f"the cluster answered {error.status} {error.reason}"
