"""A container's log. Following it survives a dropped stream, and repeats no line."""

import io
import time
from collections import Counter, deque
from collections.abc import Iterator

import urllib3

from shunter.api.errors import BackendError
from shunter.backends.kubernetes.connection import ApiError, Connection

_SECOND = len("2026-01-01T00:00:00")
_QUIET_SECONDS = 300  # a stream that is silent this long may be dead
_MAX_FAILURES = 60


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
