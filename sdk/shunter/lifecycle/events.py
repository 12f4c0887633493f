"""The events that a change of status is worth."""

from dataclasses import dataclass

from shunter.api.status import Phase, Reason, TrainJobStatus

_ROUTINE = (Reason.STEP_STARTING, Reason.STEP_RUNNING, Reason.WAITING_FOR_POD)
_NORMAL = (Reason.SUSPENDED, Reason.RESUMED, Reason.ALL_JOBS_COMPLETED, Reason.WAITING_FOR_NAME)
# Their messages may quote a pod's log, which readers of Events have no right to.
_QUOTING: dict[str, str] = {
    Reason.CONTAINER_RESTARTING: "Kubernetes is retrying a failed container",
    Reason.WAITING_FOR_POD: "waiting for a pod",
    Reason.RESTARTING: "restarting after a failure",
    Reason.BACKING_OFF: "waiting before the next restart",
    Reason.FAILED_JOBS: "a step failed",
    Reason.REACHED_MAX_RESTARTS: "a step failed, and no restart is left",
    Reason.FAILED_BY_POLICY: "a step failed, and the failurePolicy ends the job",
    Reason.DEADLINE_EXCEEDED: "ran past activeDeadlineSeconds",
}


@dataclass(frozen=True)
class Announcement:
    reason: str
    message: str

    @property
    def type(self) -> str:
        return "Normal" if self.reason in _NORMAL else "Warning"


def public_message(reason: str | None, message: str | None) -> str:
    """A status's message, as an Event or the operator's log may have it."""
    general = _QUOTING.get(reason or "")
    return f"{general}; the TrainJob's status.message says more" if general else message or ""


def announcements(before: TrainJobStatus, after: TrainJobStatus) -> list[Announcement]:
    news = []
    if before.condition(Phase.SUSPENDED) and not after.conditions:
        news.append(Announcement(Reason.RESUMED, "resumed"))
    if after.reason and after.reason != before.reason and after.reason not in _ROUTINE:
        news.append(Announcement(after.reason, after.message or ""))
    return news
