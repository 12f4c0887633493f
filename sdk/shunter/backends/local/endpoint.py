"""Kubeflow's reporting protocol for a local run. On loopback, a token is enough without TLS."""

import contextlib
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from shunter.api.errors import InvalidInput
from shunter.api.status import TrainJobStatus
from shunter.backends.base import BackendError
from shunter.backends.local.programs import LOOPBACK
from shunter.backends.local.run_folder import RunFolder, write_stored
from shunter.protocol.history import HISTORY_KEY, History, with_timeline
from shunter.protocol.progress import (
    PendingProgress,
    Rejected,
    check_size,
    encoded,
    read_update,
    route,
)

_PAUSE_SECONDS = 0.5


class LocalEndpoint(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, run: RunFolder, namespace: str, name: str) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.address = f"http://{LOOPBACK}:{self.server_address[1]}"
        self._run, self._route, self._token = run, route(namespace, name), secrets.token_urlsafe()
        run.token.touch(mode=0o600)
        run.token.write_text(self._token)
        self._news: PendingProgress | None = None
        self._lock, self._next_write = threading.Lock(), 0.0
        try:
            self._history = run.stored_history()
        except (BackendError, InvalidInput):  # a chart is no reason not to resume
            self._history = History()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def admit(self, path: str, authorization: str) -> None:
        given = authorization.encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
            raise Rejected(403, "the token is missing, or is not this job's")
        if path != self._route:
            raise Rejected(404, f"POST to {self._route}")

    def receive(self, body: bytes) -> None:
        update = read_update(body)
        with self._lock:
            self._news = self._news or PendingProgress()
            self._news.add(update, time.time())

    def store(self, status: TrainJobStatus, *, at_once: bool = False) -> TrainJobStatus:
        """Writes what has arrived to the history, and returns the status with it."""
        if not self._news or not (at_once or self._next_write <= time.monotonic()):
            return status
        with self._lock:
            news, self._news = self._news, None
        self._next_write = time.monotonic() + _PAUSE_SECONDS
        self._history = news.added_to(with_timeline(self._history, status))
        with contextlib.suppress(OSError):  # the next report tries again
            write_stored(self._run.history, {HISTORY_KEY: self._history.model_dump(mode="json")})
        return news.shown_in(status)


class _Handler(BaseHTTPRequestHandler):
    server: LocalEndpoint
    timeout = 10

    def do_POST(self) -> None:
        try:
            length = self.headers.get("Content-Length", "")[:20]
            size = int(length) if length.isdecimal() else 0
            check_size(size)
            # Read before any answer: closing on unread bytes resets the connection.
            code, body = 200, self.rfile.read(size)
            self.server.admit(self.path, self.headers.get("Authorization", ""))
            self.server.receive(body)
        except Rejected as rejection:
            code, body = rejection.code, encoded(rejection.status())
        with contextlib.suppress(OSError):
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
