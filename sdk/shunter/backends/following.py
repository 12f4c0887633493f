"""Logs across attempts: those of the pods that there are, and the files on the job's volume."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from pathlib import PurePosixPath

from shunter.backends.base import Backend, NotFound, Pod, StoredJob
from shunter.backends.outputs import open_outputs
from shunter.protocol.logs import attempt_mark

Lines = Generator[tuple[str, str], None, None]
"""Whose each is, and its text."""
_POLL_SECONDS = 0.5


def pod_lines(
    backend: Backend, name: str, wanted: Callable[[Pod], bool], *, follow: bool, earlier: bool
) -> Lines:
    """When following, goes on through restarts and suspensions until the step or the job ends."""
    seen: set[str] = set()
    labels: set[str] = set()
    readers = _Readers()
    while True:
        job = backend.job(name)
        pods = list(filter(wanted, backend.pods(job)))
        for pod, attempt, is_newest in with_attempts(job, pods):
            if pod.state.name in seen or (pod.state.phase == "Pending" and not pod.state.exit):
                continue
            seen.add(pod.state.name)
            if not (is_newest or earlier or pod.label in labels):
                continue
            yield from readers.rest_of(pod.label)
            if earlier or pod.label in labels:
                yield pod.label, attempt_mark(attempt)
            labels.add(pod.label)
            lines = backend.logs(job, pod, follow=follow and is_newest)
            if follow and not pod.state.finished:
                readers.start(pod.label, lines)
            else:
                yield from ((pod.label, line) for line in lines)
        steps = {pod.state.step for pod in pods}
        states = (state for state in job.status.jobs_status or [] if state.name in steps)
        is_done = any(s.succeeded and not s.active for s in states)
        if not follow or job.status.ending or is_done:
            for label in labels:
                yield from readers.rest_of(label)
            return
        yield from readers.within(_POLL_SECONDS)


def file_lines(
    backend: Backend,
    job: StoredJob,
    stem: str,
    *,
    follow: bool,
    until: Callable[[], bool] = lambda: False,
) -> Lines:
    """Of the files in logs/ whose stem matches, which every attempt has added to."""
    offsets: dict[str, int] = {}
    pending: dict[str, bytes] = defaultdict(bytes)
    with open_outputs(backend, job) as outputs:
        while True:
            is_last = not follow or until() or job.is_over or backend.job(job.name).is_over
            with outputs.read(f"logs/{stem}.log", offsets) as transfer:
                for name, size in transfer.sizes.items():
                    offsets[name], whose = offsets.get(name, 0) + size, PurePosixPath(name).stem
                    for chunk in transfer.chunks(name):
                        *lines, pending[whose] = (pending[whose] + chunk).split(b"\n")
                        yield from ((whose, line.decode(errors="replace")) for line in lines)
            if is_last:
                break
            time.sleep(2 * _POLL_SECONDS)
    yield from ((whose, rest.decode(errors="replace")) for whose, rest in pending.items() if rest)
    if not offsets:
        problem = f'job "{job.name}" has written no logs/{stem}.log to its volume'
        raise NotFound("", f"{problem}; --step reads a pod's own log")


def with_attempts(job: StoredJob, pods: list[Pod]) -> Iterator[tuple[Pod, int, bool]]:
    """With its attempt, and whether it is the newest of its name. Earlier pods may be gone."""
    status = job.status
    for place, pod in enumerate(pods):
        earlier = sum(other.label == pod.label for other in pods[:place])
        later = sum(other.label == pod.label for other in pods[place + 1 :])
        current = (status.restarts or 0) + (status.resumes or 0)
        is_trainer = pod.state.step == "node"
        yield pod, max(earlier, current - later if is_trainer else pod.state.attempt), not later


class _Readers:
    """A thread for each running pod."""

    def __init__(self) -> None:
        self._lines: queue.Queue[tuple[str, str | Exception | None]] = queue.Queue(10_000)
        self._open: set[str] = set()

    def start(self, label: str, lines: Iterator[str]) -> None:
        def read() -> None:
            try:
                for line in lines:
                    self._lines.put((label, line))
                self._lines.put((label, None))
            except Exception as error:
                self._lines.put((label, error))

        self._open.add(label)
        threading.Thread(target=read, daemon=True).start()

    def within(self, seconds: float) -> Lines:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                label, item = self._lines.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(item, Exception):
                raise item
            if item is None:
                self._open.discard(label)
                return
            yield label, item

    def rest_of(self, label: str) -> Lines:
        """A pod on a lost machine may never end its log, so a silence ends the wait."""
        is_silent = False
        while label in self._open and not is_silent:
            is_silent = True
            for line in self.within(10 * _POLL_SECONDS):
                is_silent = is_silent and line[0] != label
                yield line
