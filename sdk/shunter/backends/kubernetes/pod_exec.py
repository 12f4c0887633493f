"""Runs Python in a pod's container, as `kubectl exec` does."""

import contextlib
import json
import socket
from collections.abc import Generator
from urllib.parse import urlencode, urlsplit

from websocket import WebSocket, WebSocketBadStatusException, WebSocketException, create_connection

from shunter.api.errors import BackendError
from shunter.backends.kubernetes.connection import Connection
from shunter.kubeconfig import ClusterAccess, Proxy

_CONNECT_SECONDS, _QUIET_SECONDS = 30, 300
_STDOUT, _STDERR, _ENDING = b"\x01", b"\x02", b"\x03"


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
        return socket.create_connection(server, _CONNECT_SECONDS)
    if proxy.scheme == "https":
        problem = f"cannot run a command in a pod through {proxy.url}"
        raise BackendError(f"{problem}; use an http:// or socks5:// proxy")
    import socks

    tunnel: socket.socket = socks.create_connection(
        server,
        _CONNECT_SECONDS,
        proxy_type=socks.PROXY_TYPES[proxy.scheme.upper()],
        proxy_addr=proxy.host,
        proxy_port=proxy.port,
        proxy_username=proxy.username,
        proxy_password=proxy.password,
    )
    return tunnel
