"""How a job ends, and what is removed afterwards. An ending is final."""

from datetime import datetime, timedelta

from shunter.api.status import Phase, StepStatus, TrainJobStatus, timestamp
from shunter.lifecycle.actions import Decision, Delete, Note, changed, with_condition
from shunter.lifecycle.observed import Child, Observed


def ended(
    status: TrainJobStatus, phase: Phase, note: Note, now: datetime, ttl: int | None = None
) -> TrainJobStatus:
    """With a `ttl`, the finished Jobs, the Service and scratch claims go that much later."""
    cleanup_time = None if ttl is None else timestamp(now + timedelta(seconds=ttl))
    status = changed(
        status, jobs_status=without_activity(status.jobs_status), cleanup_time=cleanup_time
    )
    return with_condition(status, phase, note, now)


def without_activity(steps: list[StepStatus] | None) -> list[StepStatus] | None:
    return steps and [s.model_copy(update={"active": 0, "ready": 0, "suspended": 0}) for s in steps]


def clean_up(uid: str, status: TrainJobStatus, observed: Observed, now: datetime) -> Decision:
    """Needs no plan, so a finished job costs the operator next to nothing."""
    due = datetime.fromisoformat(status.cleanup_time) if status.cleanup_time else None
    expired = due is not None and due <= now
    doomed: list[tuple[str, Child]] = [
        ("Job", job)
        for job in observed.jobs.values()
        if expired or not (job.finished or job.name in (status.finished_jobs or []))
    ]
    if expired:
        results = status.claim and status.claim.name  # no deadline or TTL deletes a trained model
        doomed += [("Service", service) for service in observed.own_services]
        doomed += [("PersistentVolumeClaim", c) for c in observed.own_claims if c.name != results]
    actions = [
        Delete(kind, child.name, child.uid)
        for kind, child in doomed
        if child.owner_uid == uid and not child.terminating
    ]
    return Decision(status, actions, None if expired else due)
