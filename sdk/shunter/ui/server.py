"""The page's HTTP server, with the checks that keep other sites and other users out."""

import contextlib
import json
import re
import secrets
import sys
import traceback
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl, unquote

from shunter.api.errors import BackendError, InvalidInput
from shunter.api.redaction import redact_text
from shunter.backends.base import Backend, NotFound
from shunter.ui.routes import Routes

LOOPBACK = "127.0.0.1"
MAX_BODY_BYTES = 2**20
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Any port is allowed, since an SSH tunnel may use another.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Denied(Exception):
    """A request that is refused with an HTTP status."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server(ThreadingHTTPServer):
    """Serves the page's files and its API on loopback."""

    request_queue_size = 64

    def __init__(self, backends: Sequence[Backend], port: int | None) -> None:
        self.routes = Routes(backends)
        try:
            super().__init__((LOOPBACK, port or 0), _Handler)
        except OSError as error:
            problem = f"cannot listen on {port} ({error.strerror})"
            raise InvalidInput("--port", f"{problem}; choose another, or drop it") from None
        # Not a cookie: a browser would send that to every other port of this machine too.
        self.key = secrets.token_urlsafe(24)
        directory = files("shunter.ui") / "static"
        self.files = {f"/{file.name}": file for file in directory.iterdir()}

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's version makes a DNS lookup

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
        """Log nothing, as the page polls every second."""

    def _answer(self) -> tuple[str, bytes]:
        # Refuse DNS rebinding: a site that resolves to loopback still sends its own name.
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            raise Denied(HTTPStatus.FORBIDDEN, f"Host: must be {LOOPBACK} or localhost")
        path, _, query = self.path.partition("?")
        path = "/index.html" if path == "/" else path
        if self.command == "GET" and (file := self.server.files.get(path)):
            return _TYPES.get(path.rpartition(".")[2], "text/plain"), file.read_bytes()
        self._check_caller()
        parts = [unquote(part) for part in path.split("/")[1:]]
        if self.command == "GET":
            answer = self.server.routes.get(parts, dict(parse_qsl(query)))
        else:
            answer = self.server.routes.post(parts, self._body())
        return "application/json", json.dumps(answer).encode()

    def _check_caller(self) -> None:
        own = f"http://{self.headers['Host']}"
        if self.headers.get("Origin", own) != own:
            raise Denied(HTTPStatus.FORBIDDEN, "Origin: must be the page itself")
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self.server.key}".encode()):
            fix = "open the full URL that `shunter ui` printed"
            raise Denied(HTTPStatus.UNAUTHORIZED, f"The key is missing or out of date; {fix}")

    def _body(self) -> object:
        if not re.fullmatch("[0-9]{1,18}", length := self.headers.get("Content-Length", "")):
            raise Denied(HTTPStatus.LENGTH_REQUIRED, "Content-Length: is required; add it")
        if int(length) > MAX_BODY_BYTES:
            problem = f"the request is larger than {MAX_BODY_BYTES // 2**20} MiB; shorten it"
            raise Denied(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
        try:
            return json.loads(self.rfile.read(int(length)))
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
    """Serve until Ctrl-C, on a free port unless one is given."""
    with Server(backends, port) as server, contextlib.suppress(KeyboardInterrupt):
        # No browser is started: other users can read a command line, and so the key.
        places = " and ".join(backend.place for backend in backends)
        url = f"http://{LOOPBACK}:{server.server_address[1]}/#key={server.key}"
        print(f"The jobs {places} are at\n\n  {url}\n")
        print("Anyone with this URL can act as you. Ctrl-C stops the page, not the jobs.")
        sys.stdout.flush()
        server.serve_forever()
