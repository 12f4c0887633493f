"""The HTTP client that a trainer sends its progress reports with."""

import contextlib
import os
import ssl
import threading
from collections.abc import Callable
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from shunter.protocol.progress import CA_VARIABLE, TOKEN_VARIABLE, URL_VARIABLE

_TIMEOUT_SECONDS = 5


class ProgressClient:
    """Sends reports from a background thread, bypassing any proxy. It never raises."""

    def __init__(self, compose: Callable[[], bytes | None]) -> None:
        """`compose` runs on that thread, and returns the next report's body, if there is one."""
        self._compose, self._url = compose, urlsplit(os.environ[URL_VARIABLE])
        # A local run has no API server to overload.
        self.pause = 5.0 if self._url.scheme == "https" else 1.0
        self.delivered: bytes | None = None
        self._is_failing, self._is_stopped = False, False
        self._requested, self._completed = 0, 0
        self._condition = threading.Condition()
        threading.Thread(target=self._run, name="shunter-progress", daemon=True).start()

    def send_now(self, seconds: float = 0) -> bool:
        """Send now, and wait up to `seconds` for success, unless the last report failed."""
        with self._condition:
            self._requested = ticket = self._requested + 1
            self._condition.notify_all()
            timeout = 0 if self._is_failing else seconds
            answered = self._condition.wait_for(lambda: self._completed >= ticket, timeout)
            return answered and not self._is_failing

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._requested > self._completed, self.pause)
                ticket = self._requested
                if self._is_stopped and ticket == self._completed:
                    return
            is_failing = True
            with contextlib.suppress(Exception):  # a failed report must never stop training
                if (body := self._compose()) and self._post(body):
                    self.delivered = body
                is_failing = bool(body) and self.delivered is not body
            with self._condition:
                self._completed, self._is_failing = ticket, is_failing
                self._condition.notify_all()

    def _post(self, body: bytes) -> bool:
        # Both files are read each time: the token is rotated, and the CA may come late.
        token, ca = Path(os.environ[TOKEN_VARIABLE]).read_text(), os.environ.get(CA_VARIABLE)
        if self._url.scheme == "https":
            context = ssl.create_default_context(cafile=ca)
            connection: HTTPConnection = HTTPSConnection(
                self._url.netloc, timeout=_TIMEOUT_SECONDS, context=context
            )
        else:
            connection = HTTPConnection(self._url.netloc, timeout=_TIMEOUT_SECONDS)
        headers = {"Authorization": f"Bearer {token.strip()}", "Content-Type": "application/json"}
        with contextlib.closing(connection):
            connection.request("POST", self._url.path, body, headers)
            response = connection.getresponse()
            response.read()
            return response.status == 200
