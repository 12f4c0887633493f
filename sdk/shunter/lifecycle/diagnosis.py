"""Says why a Job failed, in the words of the program that failed."""

import re
import signal
from collections.abc import Sequence

from shunter.api.log_lines import ERROR_PREFIX, LAUNCHER_REPORT, as_plain_text
from shunter.lifecycle.observed import Exit, JobState, Observed, PodState

LOG_LINES = 200
LOG_BYTES = 256 * 1024
_PODS_READ = 8

_RANK_PREFIX = re.compile(r"^\[\w+\]: ?")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(Error|Exception|Interrupt|Exit)(: |$)")
_LAUNCHER_EXIT = re.compile(r"failed \(exitcode: (-?\d+)\)")
# What the other ranks say when one goes away.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|DistNetworkError|RendezvousConnectionError"
    r"|SignalException|ncclRemoteError|got signal: 15"
)


def pods_to_read(observed: Observed) -> list[PodState]:
    """The pods whose logs the next decision will quote."""
    current = {job.uid for job in observed.jobs.values() if not job.complete and not job.suspended}
    pods = [p for p in observed.pods if p.exit and not p.exit.message and p.owner_uid in current]
    return [] if observed.status.ending else sorted(pods, key=_order_of_exit)[:_PODS_READ]


def job_error(job: JobState, pods: Sequence[PodState]) -> str | None:
    """None if no pod is left to tell."""
    errors = [(pod, _pod_error(pod)) for pod in sorted(pods, key=_order_of_exit)]
    causes = [(pod, error) for pod, error in errors if error]
    if not causes:
        return None
    pod, error = min(causes, key=lambda cause: bool(_ECHO.search(cause[1])))
    where = f"{job.step}-{pod.index}" if pod.index or len(pods) > 1 else job.step
    return f"{where} failed: {error}"


def _order_of_exit(pod: PodState) -> tuple[bool, bool, str]:
    return pod.exit is None, pod.terminating, pod.exit.time if pod.exit else ""


def _pod_error(pod: PodState) -> str:
    if pod.phase == "Failed" and pod.message:
        return f"{pod.reason}: {pod.message}"
    if not pod.exit:
        return ""
    if pod.exit.reason == "OOMKilled":
        return "it ran out of memory; raise its memory limit or lower batch_size"
    return " ".join(pod.exit.message.split()) or _last_words(pod.log, pod.exit)


def _last_words(log: str, exit: Exit) -> str:
    lines = [as_plain_text(line) for line in log.splitlines()]
    lines = [line for line in (_RANK_PREFIX.sub("", line).rstrip() for line in lines) if line]
    own = [line.partition(ERROR_PREFIX)[2] for line in lines if ERROR_PREFIX in line]
    if own:
        return min(own, key=lambda error: bool(_ECHO.search(error)))

    report = next((n for n, line in enumerate(lines) if LAUNCHER_REPORT.match(line)), len(lines))
    worker_exit = _LAUNCHER_EXIT.search("\n".join(lines[report:]))
    code = int(worker_exit[1]) if worker_exit else exit.code
    # With no worker's exit in it, the report is of the launcher's own failure.
    spoken = lines[:report] if worker_exit else lines
    raised = [line for line in reversed(spoken) if _EXCEPTION.match(line)]
    if raised and not _signal_name(code):
        return min(raised, key=lambda error: bool(_ECHO.search(error)))
    ending = f"killed by {_signal_name(code)}" if _signal_name(code) else f"exit code {code}"
    return f"{ending}, after: {spoken[-1].strip()}" if spoken else ending


def _signal_name(code: int) -> str | None:
    number = -code if code < 0 else code - 128
    return signal.Signals(number).name if number in list(signal.Signals) else None
