"""Says why a Job failed, in the words of the program that failed."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from shunter.lifecycle.observed import Exit, JobState, Observed, PodState
from shunter.protocol.logs import ERROR_PREFIX, LAUNCHER_REPORT, PEER_ERROR, as_plain_text
from shunter.protocol.termination import ErrorKind, Report

LOG_LINES = 200
LOG_BYTES = 256 * 1024
_PODS_READ = 8
_LONGEST_LINE = 4096  # as much as a termination message, and no pattern takes long over it

_RANK_PREFIX = re.compile(r"^\[\w+\]: ?")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(Error|Exception|Interrupt|Exit)(: |$)")
_LAUNCHER_EXIT = re.compile(r"failed \(exitcode: (-?\d{1,10})\)")
_ENDING = re.compile(r"(?:killed by SIG\w+|exit code -?\d+)(?P<quote>, after: )?")
_RANKING = list(ErrorKind)
_OUT_OF_MEMORY = "it ran out of memory; raise its memory limit or lower batch_size"
_KILLED = "killed by SIGKILL"


@dataclass(frozen=True)
class Cause:
    where: str
    error: str
    trouble: ErrorKind
    rank: int | None = None
    activity: str = ""
    is_explained: bool = False
    """Whether the program itself said what went wrong."""

    @property
    def text(self) -> str:
        place = ", ".join(filter(None, [f"rank {self.rank}", self.activity]))
        return f"{self.where} failed: {'' if self.rank is None else f'{place}: '}{self.error}"


def pods_to_read(observed: Observed) -> list[PodState]:
    """The pods whose logs the next decision will quote."""
    current = {job.uid for job in observed.jobs.values() if not job.complete and not job.suspended}
    pods = [p for p in observed.pods if p.owner_uid in current and _needs_its_log(p)]
    return [] if observed.status.ending else sorted(pods, key=_order_of_exit)[:_PODS_READ]


def job_error(job: JobState, pods: Sequence[PodState]) -> str | None:
    """None if no pod is left to tell."""
    cause = first_cause(job, pods, several=len(pods) > 1)
    return cause.text if cause else None


def first_cause(job: JobState, pods: Sequence[PodState], *, several: bool) -> Cause | None:
    """Never a peer's echo, if any pod has more to say."""
    causes = (
        _cause(pod, f"{job.step}-{pod.index}" if pod.index or several else job.step)
        for pod in sorted(pods, key=_order_of_exit)
    )
    return min(filter(None, causes), key=lambda cause: _RANKING.index(cause.trouble), default=None)


def _needs_its_log(pod: PodState) -> bool:
    return bool(pod.exit and not pod.exit.message and not (pod.report and pod.report.message))


def _order_of_exit(pod: PodState) -> tuple[bool, bool, str]:
    return pod.exit is None, pod.terminating, pod.exit.time if pod.exit else ""


def _cause(pod: PodState, where: str) -> Cause | None:
    if pod.phase == "Failed" and pod.message:
        return Cause(where, f"{pod.reason}: {pod.message}", ErrorKind.ERROR)
    if not pod.exit:
        return None
    report = pod.report or Report(shunter_report=1)
    # When a whole container is killed, no rank is left to say which it was, so its first stands in.
    rank = report.first_rank if report.rank is None else report.rank
    after = "" if report.step is None else f"after step {report.step}"
    activity = _one_line(report.activity) or after
    if pod.exit.is_out_of_memory:
        return Cause(where, _OUT_OF_MEMORY, ErrorKind.ERROR, rank, activity)
    if report.trouble and report.message:
        return Cause(where, _one_line(report.message), report.trouble, rank, activity)
    error = _one_line(pod.exit.message) or _last_words(pod.log, pod.exit, pod.report)
    trouble = ErrorKind.PEER_ERROR if PEER_ERROR.search(error) else ErrorKind.ERROR
    # A termination message is in the pod's own status already.
    is_meant_for_it = pod.exit.message or (not pod.report and ERROR_PREFIX in pod.log)
    if pod.has_secrets and not is_meant_for_it:
        error = _unquoted(error, pod.exit)
    # A rank that died without a word was killed, unless the log shows that it crashed.
    is_unheard = report.trouble is ErrorKind.KILLED and not pod.log
    if error.startswith(_KILLED) or is_unheard or report.trouble is ErrorKind.STOPPED:
        trouble = report.trouble or ErrorKind.KILLED
    return Cause(where, error, trouble, rank, activity, is_explained=ERROR_PREFIX in pod.log)


def _unquoted(error: str, exit: Exit) -> str:
    """Only how it ended. Shunter's steps hide secrets in their own errors, but others do not."""
    if (ending := _ENDING.match(error)) and not ending["quote"]:
        return error
    found = ending or _EXCEPTION.match(error)
    head = found[0].removesuffix(", after: ").removesuffix(": ") if found else None
    return f"{head or f'exit code {exit.code}'}; its log may hold secrets, so see `shunter logs`"


def _one_line(text: str) -> str:
    return " ".join(as_plain_text(text).split())


def _last_words(log: str, exit: Exit, silent: Report | None) -> str:
    """With a `silent` report, the rank said nothing, and any error here is its neighbour's."""
    lines = [as_plain_text(line[:_LONGEST_LINE]) for line in log.splitlines()]
    lines = [line for line in (_RANK_PREFIX.sub("", line).rstrip() for line in lines) if line]
    own = [line.partition(ERROR_PREFIX)[2] for line in lines if ERROR_PREFIX in line]
    if own and not silent:
        return min(own, key=lambda error: bool(PEER_ERROR.search(error)))

    report = next((n for n, line in enumerate(lines) if LAUNCHER_REPORT.match(line)), len(lines))
    worker_exit = _LAUNCHER_EXIT.search("\n".join(lines[report:]))
    code = int(worker_exit[1]) if worker_exit else exit.code
    # With no worker's exit in it, the report is of the launcher's own failure.
    spoken = lines[:report] if worker_exit else lines
    raised = [line for line in reversed(spoken) if _EXCEPTION.match(line)]
    if raised and not _signal_name(code):
        return min(raised, key=lambda error: bool(PEER_ERROR.search(error)))
    ending = f"killed by {_signal_name(code)}" if _signal_name(code) else f"exit code {code}"
    if silent and ending == _KILLED:
        return f"{ending}; unless someone did that, the host ran out of memory, so lower batch_size"
    return f"{ending}, after: {spoken[-1].strip()}" if spoken and not silent else ending


def _signal_name(code: int) -> str | None:
    number = -code if code < 0 else code - 128
    return signal.Signals(number).name if number in list(signal.Signals) else None
