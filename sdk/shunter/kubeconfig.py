"""Loads the API server's URL, TLS settings, proxy and token, for the client and the operator.

The kubernetes package only loads credentials here. Its request and websocket code changes with
each release, and handles proxies differently from kubectl.
"""

import contextlib
import ipaddress
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import certifi
import urllib3
import yaml
from kubernetes import client, config

from shunter.api.base import Manifest
from shunter.api.errors import BackendError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080}
_RELOAD_SECONDS = 10  # an exec plugin may be slow, or ask for a login


@dataclass(frozen=True, repr=False)
class Proxy:
    """An HTTP or SOCKS proxy."""

    scheme: str
    host: str
    port: int
    username: str | None
    password: str | None

    @classmethod
    def parse(cls, text: str, source: str) -> "Proxy":
        with contextlib.suppress(ValueError):
            url = urlsplit(text if "://" in text else f"http://{text}")
            scheme = url.scheme.replace("socks5h", "socks5")  # the proxy resolves names in both
            if scheme in _PROXY_PORTS and url.hostname:
                login = (part and unquote(part) for part in (url.username, url.password))
                return cls(scheme, url.hostname, url.port or _PROXY_PORTS[scheme], *login)
        raise BackendError(f"{source} must be an http://, https:// or socks5:// URL; correct it")

    @property
    def url(self) -> str:
        """The proxy's URL without its login, safe for error messages."""
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        login = self.username and f"{self.username}:{self.password or ''}"
        return urllib3.make_headers(proxy_basic_auth=login or None)


class _TlsContext(ssl.SSLContext):
    """Checks the certificate against `server_name`, which aiohttp forgets behind a proxy."""

    server_name: str | None = None

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self.server_name:
            options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


class ClusterAccess:
    """One cluster's URL, TLS settings and proxy, and one user's credentials."""

    def __init__(
        self,
        configuration: Any,
        proxy: Proxy | None,
        namespace: str = "default",
        reload: Callable[[], "ClusterAccess"] | None = None,
    ) -> None:
        self._configuration, self._reload, self._next_reload = configuration, reload, 0.0
        self.url: str = configuration.host.rstrip("/")
        self.proxy, self.namespace = proxy, namespace
        self.tls = _tls_context(configuration)

    @classmethod
    def load(cls, files: str | None = None, context: str | None = None) -> "ClusterAccess":
        """Load `files` or $KUBECONFIG, else a pod's service account, else ~/.kube/config."""
        files = files or os.environ.get("KUBECONFIG")
        try:
            if not files and not context and (_SERVICE_ACCOUNT / "token").exists():
                return cls._of_this_pod()
            return cls._of_kubeconfig(files or "~/.kube/config", context)
        except config.ConfigException as error:
            raise BackendError(f"no cluster is configured ({error}); set KUBECONFIG") from None
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
            raise BackendError("the kubeconfig is not valid; correct it") from None

    @classmethod
    def of_configuration(cls, configuration: Any) -> "ClusterAccess":
        """Wrap the caller's own `kubernetes.client.Configuration`."""
        exempt = configuration.no_proxy or _variable("NO_PROXY")
        if not configuration.proxy or _is_exempt(configuration.host, exempt):
            return cls(configuration, None)
        proxy = Proxy.parse(configuration.proxy, "client_configuration.proxy")
        return cls(configuration, proxy)

    @classmethod
    def _of_this_pod(cls) -> "ClusterAccess":
        config.load_incluster_config(configuration := client.Configuration())
        named = _SERVICE_ACCOUNT / "namespace"
        namespace = named.read_text().strip() if named.exists() else "default"
        return cls(configuration, proxy_from_environment(configuration.host), namespace, cls.load)

    @classmethod
    def _of_kubeconfig(cls, files: str, context: str | None) -> "ClusterAccess":
        paths = (Path(file).expanduser() for file in files.split(os.pathsep) if file)
        found = {
            str(p): body for p in paths if p.is_file() and (body := yaml.safe_load(p.read_bytes()))
        }
        # As for kubectl, the first file that sets something decides. The package takes the last
        # file's context, and reads no proxy-url before its version 37.
        current = (body.get("current-context") for body in found.values())
        context = context or next(filter(None, current), None)
        configuration = client.Configuration()
        config.load_kube_config(os.pathsep.join(found), context, configuration, False)
        entry = partial(_first_entry, list(found.values()))
        chosen = entry("context", context)
        plugin = entry("user", chosen.get("user")).get("exec")
        if plugin and not configuration.api_key and not configuration.cert_file:
            problem = f"the kubeconfig's plugin {plugin.get('command')} gave no credentials"
            raise BackendError(f"{problem}; install it, or log in again")
        if named := entry("cluster", chosen["cluster"]).get("proxy-url"):
            proxy: Proxy | None = Proxy.parse(named, "the kubeconfig's proxy-url")
        else:
            proxy = proxy_from_environment(configuration.host)
        reload = partial(cls.load, files, context)
        return cls(configuration, proxy, chosen.get("namespace") or "default", reload)

    def headers(self) -> dict[str, str]:
        """Return the Authorization header. Call it for each request, as it renews the token."""
        for name in ("BearerToken", "authorization"):  # the key since version 36, and before
            if name in self._configuration.api_key:
                try:
                    token = self._configuration.get_api_key_with_prefix(name)
                except (config.ConfigException, OSError) as error:
                    raise BackendError(f"cannot renew the cluster's token ({error})") from None
                return {"Authorization": token.strip()} if token else {}
        return {}

    def reloaded(self) -> "ClusterAccess":
        """Reload the credentials after a 401. Return `self` if that is too soon or impossible."""
        if not self._reload or time.monotonic() < self._next_reload:
            return self
        self._next_reload = time.monotonic() + _RELOAD_SECONDS
        fresh = self._reload()
        fresh._next_reload = self._next_reload
        return fresh if fresh.url == self.url else self


def proxy_from_environment(server: str) -> Proxy | None:
    """Choose as kubectl does: HTTPS_PROXY or HTTP_PROXY, except for loopback and NO_PROXY."""
    name = f"{urlsplit(server).scheme.upper()}_PROXY"
    exempt = f"localhost,127.0.0.0/8,::1/128,{_variable('NO_PROXY')}"
    if not _variable(name) or _is_exempt(server, exempt):
        return None
    return Proxy.parse(_variable(name), name)


def _is_exempt(server: str, no_proxy: str) -> bool:
    url, rules = urlsplit(server), [rule.strip() for rule in no_proxy.split(",")]
    for rule in rules:
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(rule, strict=False):
                return True
    names = ",".join(rule.removeprefix("*.") for rule in rules)
    address = f"{url.hostname}:{url.port or _PROXY_PORTS.get(url.scheme)}"
    return "*" in rules or bool(proxy_bypass_environment(address, {"no": names}))


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _first_entry(files: list[Manifest], kind: str, name: str | None) -> Manifest:
    entries = (entry for body in files for entry in body.get(f"{kind}s") or [])
    return next((entry[kind] or {} for entry in entries if entry["name"] == name), {})


def _tls_context(configuration: Any) -> _TlsContext:
    # Not ssl.create_default_context: from Python 3.13 on, it refuses CAs that kubectl accepts.
    context = _TlsContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    expected = configuration.assert_hostname
    context.server_name = configuration.tls_server_name or expected or None
    context.check_hostname = bool(configuration.verify_ssl) and expected is not False
    ca_file, ca_text = configuration.ssl_ca_cert, getattr(configuration, "ca_cert_data", None)
    try:
        if not configuration.verify_ssl:
            context.verify_mode = ssl.CERT_NONE
        elif ca_file or ca_text:
            context.load_verify_locations(ca_file, cadata=ca_text)
        else:
            context.load_default_certs()
            context.load_verify_locations(certifi.where())
        if configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file)
    except OSError as error:
        raise BackendError(f"the kubeconfig's certificates cannot be read ({error})") from None
    return context
