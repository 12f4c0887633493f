"""The ends of the logs that a page is looking at. Each is read once, and then followed."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from secrets import token_hex

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.backends.base import Backend, BackendError, NotFound, StoredJob
from shunter.backends.following import file_lines
from shunter.ui.shown import secrets_of, shown

MAX_LINES, MAX_LINE_LENGTH = 2000, 4000
_MAX_TAILS = 32
_IDLE_SECONDS, _RETRY_SECONDS, _CLOSE_SECONDS = 30, 10, 10
_LULL_SECONDS, _CATCH_UP_SECONDS = 0.1, 2
_Reader = Callable[[Callable[[], bool]], Iterator[str]]
"""Yields a log's lines. It is given a function that says when nobody wants more."""


class _Tail:
    def __init__(self, read: _Reader, secrets: Sequence[str]) -> None:
        self._id, self._secrets = token_hex(4), secrets
        self._lines: deque[tuple[int, str]] = deque(maxlen=MAX_LINES)
        self._count, self._asked = 0, time.monotonic()
        self._problem: str | None = None
        self._failed_at = 0.0
        self._is_cut_off = False
        self.reader = reader = threading.Thread(target=self._read, args=(read,), daemon=True)
        reader.start()
        # The first answer should be the log's end, so wait for the lines to stop pouring in.
        last, deadline = None, self._asked + _CATCH_UP_SECONDS
        while reader.is_alive() and last != self._count and time.monotonic() < deadline:
            last = self._count
            reader.join(_LULL_SECONDS)

    def after(self, cursor: str) -> Manifest:
        """`cursor` is from an earlier answer. With any other, the page starts afresh."""
        self._asked = time.monotonic()
        kept = self._lines.copy()
        first, last = (kept[0][0], kept[-1][0]) if kept else (1, 0)
        reader, _, number = cursor[:30].partition("-")
        seen = int(number) if reader == self._id and number.isdecimal() else -1
        return {
            "fresh": seen < first - 1,
            # Cut only once credentials are hidden, or half of one could stay.
            "lines": [shown(text, self._secrets)[:MAX_LINE_LENGTH] for n, text in kept if n > seen],
            "dropped": first - 1,
            "cursor": f"{self._id}-{last}",
            "problem": shown(self._problem, self._secrets),
        }

    def cut_off(self) -> None:
        self._is_cut_off = True

    def needs_reopening(self, *, may_grow: bool) -> bool:
        """`may_grow` is for a file, which is written to again when a failed job resumes."""
        if self._problem:
            # On a cluster, each try at a file starts a pod.
            return time.monotonic() - self._failed_at > _RETRY_SECONDS
        return self._is_cut_off or (may_grow and not self.reader.is_alive())

    def _is_unwanted(self) -> bool:
        if time.monotonic() - self._asked > _IDLE_SECONDS:
            self.cut_off()
        return self._is_cut_off

    def _read(self, read: _Reader) -> None:
        try:
            for line in read(self._is_unwanted):
                self._count += 1
                # A progress bar redraws itself after each carriage return.
                self._lines.append((self._count, line.rpartition("\r")[2][: 2 * MAX_LINE_LENGTH]))
                if self._is_unwanted():
                    return
        except (BackendError, InvalidInput, OSError) as error:
            self._failed_at, self._problem = time.monotonic(), str(error)


class Logs:
    def __init__(self) -> None:
        self._tails: dict[tuple[str, str], _Tail] = {}
        self._lock = threading.Lock()

    def read(self, backend: Backend, job: StoredJob, name: str, cursor: str) -> Manifest:
        """`name` is a pod's, or such as `rank-3` for that rank's file, which has every attempt."""
        key, is_file = (job.uid, name), _is_file(name)
        with self._lock:
            tail = self._tails.get(key)
        if tail and not tail.needs_reopening(may_grow=is_file and not job.is_over):
            return tail.after(cursor)

        pod = None
        if not is_file:
            if not (pod := next((p for p in backend.pods(job) if p.state.name == name), None)):
                raise NotFound("", "this pod is gone, and its log with it; choose another")
            if pod.state.phase == "Pending" and not pod.state.exit:
                return {"fresh": True, "lines": [], "cursor": ""}

        def read(is_unwanted: Callable[[], bool]) -> Iterator[str]:
            if pod:
                return backend.logs(job, pod, follow=True)
            lines = file_lines(backend, job, name, follow=True, until=is_unwanted)
            return (text for _, text in lines)

        tail = _Tail(read, secrets_of(job, backend.runtime_of(job)))
        with self._lock:
            if earlier := self._tails.pop(key, None):
                earlier.cut_off()
            self._tails[key] = tail
            if len(self._tails) > _MAX_TAILS:
                self._tails.pop(next(iter(self._tails))).cut_off()
        return tail.after(cursor)

    def close(self) -> None:
        """Waits for the files' readers, so that each deletes its pod."""
        with self._lock:
            files = [tail for (_, name), tail in self._tails.items() if _is_file(name)]
        for tail in files:
            tail.cut_off()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for tail in files:
            tail.reader.join(max(0, deadline - time.monotonic()))


def _is_file(name: str) -> bool:
    return bool(re.fullmatch("rank-[0-9]{1,7}", name))
