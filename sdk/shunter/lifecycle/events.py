from shunter.api.status import Reason, TrainJobStatus
from shunter.lifecycle.status import Event, status_events


def announcements(before: TrainJobStatus, after: TrainJobStatus) -> list[Event]:
    done = after.reason == Reason.ALL_JOBS_COMPLETED != before.reason
    return status_events(before, after) + [Event(after.reason or "", after.message or "")] * done
