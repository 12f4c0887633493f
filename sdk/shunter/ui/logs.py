"""Follows the logs that the page shows, and keeps the last lines of each."""

import contextlib
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from secrets import token_hex

from shunter.api.base import Manifest
from shunter.api.errors import BackendError, InvalidInput
from shunter.backends.base import Backend, NotFound, StoredJob
from shunter.backends.logs import failed_pod, file_lines
from shunter.ui.sanitize import secrets_of, shown

MAX_LINES, MAX_LINE_LENGTH = 2000, 4000
_MAX_TAILS = 32
_IDLE_SECONDS, _RETRY_SECONDS, _CLOSE_SECONDS = 30, 10, 10
_IDLE_PAUSE_SECONDS, _CATCH_UP_SECONDS = 0.1, 2
_Reader = Callable[[Callable[[], bool]], Iterator[str]]
"""Yields a log's lines. Its argument returns True once it should stop."""


class _Tail:
    def __init__(self, read: _Reader, secrets: Sequence[str]) -> None:
        self._id, self._secrets = token_hex(4), secrets
        self._lines: deque[tuple[int, str]] = deque(maxlen=MAX_LINES)
        self._count, self._asked = 0, time.monotonic()
        self._problem: str | None = None
        self._failed_at = 0.0
        self._closed = False
        self.reader = reader = threading.Thread(target=self._read, args=(read,), daemon=True)
        reader.start()
        # Wait for the backlog, so that the first response has the end of the log.
        last, deadline = None, self._asked + _CATCH_UP_SECONDS
        while reader.is_alive() and last != self._count and time.monotonic() < deadline:
            last = self._count
            reader.join(_IDLE_PAUSE_SECONDS)

    def after(self, cursor: str) -> Manifest:
        """Return the lines after `cursor`, or all of them if it is not from this tail."""
        self._asked = time.monotonic()
        kept = self._lines.copy()
        first, last = (kept[0][0], kept[-1][0]) if kept else (1, 0)
        reader, _, number = cursor[:30].partition("-")
        seen = int(number) if reader == self._id and number.isdecimal() else -1
        return {
            "fresh": seen < first - 1,
            # Redact before truncating, which could split a credential.
            "lines": [shown(text, self._secrets)[:MAX_LINE_LENGTH] for n, text in kept if n > seen],
            "dropped": first - 1,
            "cursor": f"{self._id}-{last}",
            "problem": shown(self._problem, self._secrets),
        }

    def close(self) -> None:
        self._closed = True

    def needs_reopening(self, *, may_grow: bool) -> bool:
        """True if the log must be read again. A file `may_grow` when a failed job resumes."""
        if self._problem:
            # On a cluster, each attempt to read a file starts a helper pod.
            return time.monotonic() - self._failed_at > _RETRY_SECONDS
        return self._closed or (may_grow and not self.reader.is_alive())

    def _is_closed(self) -> bool:
        if time.monotonic() - self._asked > _IDLE_SECONDS:
            self.close()
        return self._closed

    def _read(self, read: _Reader) -> None:
        try:
            for line in read(self._is_closed):
                self._count += 1
                # A progress bar redraws itself after each carriage return.
                self._lines.append((self._count, line.rpartition("\r")[2][: 2 * MAX_LINE_LENGTH]))
                if self._is_closed():
                    return
        except (BackendError, InvalidInput, OSError) as error:
            self._failed_at, self._problem = time.monotonic(), str(error)


class Logs:
    """The logs that are being followed, by job and name."""

    def __init__(self) -> None:
        self._tails: dict[tuple[str, str], _Tail] = {}
        self._failed: dict[tuple[str, str], str | None] = {}
        self._lock = threading.Lock()

    def failed_pod(self, backend: Backend, job: StoredJob) -> str | None:
        """Return the name of the pod that failed the job. It is cached, as that may read logs."""
        if not (ending := job.status.ending):
            return None
        if (key := (job.uid, ending.last_transition_time)) not in self._failed:
            with contextlib.suppress(BackendError):
                self._failed[key] = pod.state.name if (pod := failed_pod(backend, job)) else None
        return self._failed.get(key)

    def read(self, backend: Backend, job: StoredJob, name: str, cursor: str) -> Manifest:
        """Return new lines of a pod's log, or of a rank's file if `name` is like `rank-3`."""
        key, is_file = (job.uid, name), _is_file(name)
        with self._lock:
            tail = self._tails.get(key)
        if tail and not tail.needs_reopening(may_grow=is_file and not job.is_over):
            return tail.after(cursor)

        pod = None
        if not is_file:
            if not (pod := next((p for p in backend.pods(job) if p.state.name == name), None)):
                raise NotFound("", "this pod and its log are gone; choose another")
            if pod.state.phase == "Pending" and not pod.state.exit:
                return {"fresh": True, "lines": [], "cursor": ""}

        def read(is_closed: Callable[[], bool]) -> Iterator[str]:
            if pod:
                return backend.logs(job, pod, follow=True)
            lines = file_lines(backend, job, name, follow=True, until=is_closed)
            return (text for _, text in lines)

        tail = _Tail(read, secrets_of(job, backend.runtime_of(job)))
        with self._lock:
            if earlier := self._tails.pop(key, None):
                earlier.close()
            self._tails[key] = tail
            if len(self._tails) > _MAX_TAILS:
                self._tails.pop(next(iter(self._tails))).close()
        return tail.after(cursor)

    def close(self) -> None:
        """Stop the files' readers, and wait for them to delete their helper pods."""
        with self._lock:
            files = [tail for (_, name), tail in self._tails.items() if _is_file(name)]
        for tail in files:
            tail.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for tail in files:
            tail.reader.join(max(0, deadline - time.monotonic()))


def _is_file(name: str) -> bool:
    return bool(re.fullmatch("rank-[0-9]{1,7}", name))
