"""Streams from a pod: its log, and the output of a command run through `exec`."""

import contextlib
import io
import json
import socket
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from urllib.parse import urlencode, urlsplit

import urllib3
from websocket import WebSocket, WebSocketBadStatusException, WebSocketException, create_connection

from shunter.api.errors import BackendError
from shunter.backends.kubernetes.connection import ApiError, Connection
from shunter.kubeconfig import ClusterAccess, Proxy

_SECOND = len("2026-01-01T00:00:00")
_QUIET_SECONDS = 300  # a stream that is silent this long may be dead
_MAX_FAILURES = 60
_EXEC_CONNECT_SECONDS = 30
_STDOUT, _STDERR, _ENDING = b"\x01", b"\x02", b"\x03"


def pod_log(api: Connection, pod_path: str, container: str, *, follow: bool) -> Iterator[str]:
    """Yield a container's log. Following survives a dropped stream, and repeats no line."""
    # A stream resumes only from a whole second, so remember the last second's lines.
    recent: deque[str] = deque()
    failures, running = 0, follow
    while True:
        query = {"container": container, "timestamps": "true", "follow": str(running).lower()}
        if recent:
            query["sinceTime"] = f"{recent[0][:_SECOND]}Z"
        repeats = Counter(recent)
        try:
            for line in _lines(api, pod_path, query):
                failures = 0
                if repeats[line]:
                    repeats[line] -= 1
                elif line.endswith("\n") or not running:
                    recent.append(line)
                    while recent[0][:_SECOND] < line[:_SECOND]:
                        recent.popleft()
                    yield line.partition(" ")[2].rstrip("\r\n")
            if not running:
                return
            pod = api.find(pod_path)
            running = bool(pod and pod["status"]["phase"] not in ("Succeeded", "Failed"))
        except (BackendError, urllib3.exceptions.HTTPError) as error:
            if isinstance(error, ApiError) and error.code in (400, 404):
                return  # the container never started, or the pod has gone
            failures += not isinstance(error, urllib3.exceptions.ReadTimeoutError)
            refused = isinstance(error, ApiError) and error.code in (401, 403)
            if not follow or refused or failures > _MAX_FAILURES:
                raise BackendError(f"cannot read the log: {error}") from None
        if running or failures:
            time.sleep(1)


def _lines(api: Connection, pod_path: str, query: dict[str, str]) -> Iterator[str]:
    response = api.open("GET", f"{pod_path}/log", query, timeout=_QUIET_SECONDS)
    response.auto_close = False  # type: ignore[attr-defined]
    with response:
        yield from io.TextIOWrapper(response, "utf-8", "replace", newline="\n")  # type: ignore[type-var]


def python_in(
    api: Connection, pod: str, container: str, arguments: list[str]
) -> Generator[bytes, None, None]:
    """Run Python in a container, as `kubectl exec` does, and yield its standard output."""
    query = {"container": container, "stdout": "true", "stderr": "true"}
    target = f"{pod}/exec?{urlencode({**query, 'command': ['python', *arguments]}, doseq=True)}"
    errors, ending = b"", b""
    try:
        stream = _websocket(api.access, target)
        with contextlib.closing(stream):
            stream.settimeout(_QUIET_SECONDS)
            while isinstance(frame := stream.recv(), bytes):  # the last frame is an empty string
                if frame[:1] == _STDOUT:
                    yield frame[1:]
                elif frame[:1] == _STDERR:
                    errors = (errors + frame[1:])[-2000:]
                elif frame[:1] == _ENDING:
                    ending += frame[1:]
    except WebSocketBadStatusException as error:
        problem = f"the cluster answered {error.status_code} when asked to read the PVC"
        raise BackendError(f"{problem}; you need get and create on pods/exec") from None
    except (WebSocketException, OSError) as error:
        raise BackendError(f"the connection to the PVC broke ({error}); try again") from None
    if ending and (status := json.loads(ending))["status"] != "Success":
        cause = errors.decode(errors="replace").splitlines() or [status.get("message")]
        raise BackendError(f"cannot read the PVC: {cause[-1]}")


def _websocket(access: ClusterAccess, target: str) -> WebSocket:
    """Open a WebSocket on our own socket, as the library has other rules for proxies."""
    url = urlsplit(access.url)
    host, is_tls = url.hostname or "", url.scheme == "https"
    connection = _connect((host, url.port or (443 if is_tls else 80)), access.proxy)
    if is_tls:
        name = access.tls.server_name or host
        connection = access.tls.wrap_socket(connection, server_hostname=name)
    return create_connection(
        access.url.replace("http", "ws", 1) + target,
        socket=connection,
        header=access.headers(),
        subprotocols=["v4.channel.k8s.io"],
        redirect_limit=0,
    )


def _connect(server: tuple[str, int], proxy: Proxy | None) -> socket.socket:
    if not proxy:
        return socket.create_connection(server, _EXEC_CONNECT_SECONDS)
    if proxy.scheme == "https":
        problem = f"cannot run a command in a pod through {proxy.url}"
        raise BackendError(f"{problem}; use an http:// or socks5:// proxy")
    import socks

    tunnel: socket.socket = socks.create_connection(
        server,
        _EXEC_CONNECT_SECONDS,
        proxy_type=socks.PROXY_TYPES[proxy.scheme.upper()],
        proxy_addr=proxy.host,
        proxy_port=proxy.port,
        proxy_username=proxy.username,
        proxy_password=proxy.password,
    )
    return tunnel
