"""Sends reports from a thread of its own, past any proxy. It never raises."""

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
    def __init__(self, compose: Callable[[], bytes | None]) -> None:
        """`compose` gives the body that is due, if any. It runs on the courier's thread."""
        self._compose, self._url = compose, urlsplit(os.environ[URL_VARIABLE])
        # A local runner has no API server to spare.
        self.pause = 5.0 if self._url.scheme == "https" else 1.0
        self.delivered: bytes | None = None
        self._is_failing, self._is_stopped = False, False
        self._asked, self._served = 0, 0
        self._change = threading.Condition()
        threading.Thread(target=self._run, name="shunter-progress", daemon=True).start()

    def hurry(self, seconds: float = 0) -> bool:
        """Sends now. Waits that long for the answer, unless the last report failed."""
        with self._change:
            self._asked = ticket = self._asked + 1
            self._change.notify_all()
            patience = 0 if self._is_failing else seconds
            answered = self._change.wait_for(lambda: self._served >= ticket, patience)
            return answered and not self._is_failing

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._asked > self._served, self.pause)
                ticket = self._asked
                if self._is_stopped and ticket == self._served:
                    return
            is_failing = True
            with contextlib.suppress(Exception):  # whatever it was, training goes on
                if (body := self._compose()) and self._post(body):
                    self.delivered = body
                is_failing = bool(body) and self.delivered is not body
            with self._change:
                self._served, self._is_failing = ticket, is_failing
                self._change.notify_all()

    def _post(self, body: bytes) -> bool:
        # Both files are read each time: the token is rotated, and the CA may come late.
        token, authority = Path(os.environ[TOKEN_VARIABLE]).read_text(), os.environ.get(CA_VARIABLE)
        if self._url.scheme == "https":
            context = ssl.create_default_context(cafile=authority)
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
