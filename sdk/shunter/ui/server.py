"""The page's HTTP server."""

import contextlib
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl, unquote

from shunter.api.errors import InvalidInput
from shunter.api.redaction import redact_text
from shunter.backends.base import Backend, BackendError, NotFound
from shunter.ui.guard import HEADERS, LOOPBACK, Denied, Guard, body_length
from shunter.ui.routes import Routes

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, backends: Sequence[Backend], port: int | None) -> None:
        if not 0 <= (port or 0) <= 65535:
            raise InvalidInput("--port", "must be from 1 to 65535")
        self.routes = Routes(backends)
        try:
            super().__init__((LOOPBACK, port or 0), _Handler)
        except OSError as error:
            problem = f"cannot listen on {port} ({error.strerror})"
            raise InvalidInput("--port", f"{problem}; choose another, or drop it") from None
        self.guard = Guard(self.server_address[1])
        folder = files("shunter.ui") / "static"
        self.files = {f"/{file.name}": file for file in folder.iterdir()}

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own asks the DNS for this machine's name

    def server_close(self) -> None:
        super().server_close()
        self.routes.logs.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # as when a tab is closed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        try:
            self._send(HTTPStatus.OK, *self._answer())
        except (ConnectionError, TimeoutError):
            raise
        except Denied as denial:
            self._fail(denial.status, denial)
        except NotFound as error:
            self._fail(HTTPStatus.NOT_FOUND, error)
        except InvalidInput as error:
            self._fail(HTTPStatus.BAD_REQUEST, error)
        except (BackendError, OSError) as error:
            self._fail(HTTPStatus.BAD_GATEWAY, error)
        except Exception:
            traceback.print_exc()
            self._fail(HTTPStatus.INTERNAL_SERVER_ERROR, "shunter ui failed; see its terminal")

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every second."""

    def _answer(self) -> tuple[str, bytes]:
        guard = self.server.guard
        guard.check_host(self.headers)
        path, _, query = self.path.partition("?")
        path = "/index.html" if path == "/" else path
        if self.command == "GET" and (file := self.server.files.get(path)):
            return _TYPES.get(path.rpartition(".")[2], "text/plain"), file.read_bytes()
        guard.check_caller(self.headers)
        parts = [unquote(part) for part in path.split("/")[1:]]
        if self.command == "GET":
            answer = self.server.routes.get(parts, dict(parse_qsl(query)))
        else:
            answer = self.server.routes.post(parts, self._body())
        return "application/json", json.dumps(answer).encode()

    def _body(self) -> object:
        content = self.rfile.read(body_length(self.headers))
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise InvalidInput("the request", "must be JSON") from None

    def _fail(self, status: HTTPStatus, error: object) -> None:
        content = json.dumps({"error": redact_text(str(error))}).encode()
        self._send(status, "application/json", content)

    def _send(self, status: HTTPStatus, kind: str, content: bytes) -> None:
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(content))}
        for name, value in (HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


def serve(backends: Sequence[Backend], port: int | None) -> None:
    """Until Ctrl-C. Without a port, takes a free one."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # or a log's reader pod would stay
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    with Server(backends, port) as server, contextlib.suppress(KeyboardInterrupt):
        # No browser is started: other users can read a command line, and so the key.
        places = " and ".join(backend.place for backend in backends)
        print(f"The jobs {places} are at\n\n  {server.guard.address}\n")
        print("Whoever has this address can act as you. Ctrl-C stops the page, and no job.")
        sys.stdout.flush()
        server.serve_forever()
