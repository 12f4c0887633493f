"""Runs Python in a pod's container, as `kubectl exec` does."""

import contextlib
import json
from collections.abc import Generator

from kubernetes.stream.ws_client import create_websocket, get_websocket_url
from websocket import WebSocketBadStatusException, WebSocketException

from shunter.backends.base import BackendError
from shunter.backends.kubernetes.connection import Connection

_QUIET_SECONDS = 300
_STDOUT, _STDERR, _ENDING = b"\x01", b"\x02", b"\x03"


def python_in(
    api: Connection, pod: str, container: str, arguments: list[str]
) -> Generator[bytes, None, None]:
    """Yields its standard output. `pod` is the pod's path on the API server."""
    configuration = api.configuration
    query = [("container", container), ("stdout", "true"), ("stderr", "true")]
    command = ("command", ["python", *arguments])
    url = get_websocket_url(f"{configuration.host}{pod}/exec", [*query, command])
    token = configuration.auth_settings().get("BearerToken", {}).get("value")
    errors, ending = b"", b""
    try:
        socket = create_websocket(configuration, url, {"authorization": token} if token else {})
        with contextlib.closing(socket):
            socket.settimeout(_QUIET_SECONDS)
            while frame := socket.recv():
                if frame[:1] == _STDOUT:
                    yield frame[1:]
                elif frame[:1] == _STDERR:
                    errors = (errors + frame[1:])[-2000:]
                elif frame[:1] == _ENDING:
                    ending += frame[1:]
    except WebSocketBadStatusException as error:
        problem = f"the cluster answered {error.status_code} when asked to read the claim"
        raise BackendError(f"{problem}; you need get and create on pods/exec") from None
    except (WebSocketException, OSError) as error:
        raise BackendError(f"the connection to the claim broke ({error}); try again") from None
    if ending and (status := json.loads(ending))["status"] != "Success":
        cause = errors.decode(errors="replace").splitlines() or [status.get("message")]
        raise BackendError(f"cannot read the claim: {cause[-1]}")
