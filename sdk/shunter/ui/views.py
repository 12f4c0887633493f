"""Jobs, as the page's lists and headings need them."""

import os

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.redaction import secret_values, secrets_in
from shunter.api.status import Phase, TrainJobStatus
from shunter.backends.base import Backend, BackendError, StoredJob
from shunter.backends.following import with_attempts
from shunter.client.deletion_guard import plan_of
from shunter.ui.configuration import configuration
from shunter.ui.results import locations
from shunter.ui.shown import secrets_of, shown
from shunter.ui.steps import steps

_LISTED = ("phase", "restarts", "conditions", "trainerStatus", "warning")


def listing(backend: Backend) -> list[Manifest]:
    inherited = secret_values(os.environ)
    jobs = [*backend.jobs(), *backend.deleted_jobs()]
    return [shown(_row(job), [*secrets_in(job.body["spec"]), *inherited]) for job in jobs]


def detail(backend: Backend, job: StoredJob) -> object:
    status, trainer = job.status, job.body["spec"].get("trainer", {})
    planned, runtime = plan_of(backend, job), backend.runtime_of(job)
    # Only Shunter's own engines keep a log for each rank.
    training = planned.training if planned and planned.has_checkpoints else None
    view = _row(job) | {
        "message": status.message,
        "reason": status.reason,
        "goodput": status.goodput,
        "lostSteps": status.lost_steps,
        "suspend": bool(job.body["spec"].get("suspend")),
        "settings": trainer.get("args", []),
        "configuration": configuration(backend, job, planned, runtime),
        "results": locations(backend, job, planned),
        "steps": steps(job, planned),
        "pods": [
            {
                "name": pod.state.name,
                "label": pod.label,
                "step": pod.state.step,
                "attempt": attempt,
                "failed": bool(pod.state.exit),
            }
            for pod, attempt, _ in with_attempts(job, backend.pods(job))
        ],
        "ranks": training.topology.processes if training else 0,
        "history": _history(backend, job),
    }
    return shown(view, secrets_of(job, runtime))


def _history(backend: Backend, job: StoredJob) -> Manifest:
    """A job whose history cannot be read can still be seen, and deleted."""
    try:
        kept = backend.history(job)
    except (InvalidInput, BackendError) as error:
        return {"series": [], "marks": [], "spans": [], "problem": str(error)}
    return {
        "series": [{"name": n, "axis": s.axis, "points": s.points} for n, s in kept.series.items()],
        "marks": [mark.model_dump() for mark in kept.marks],
        "spans": [span.model_dump() for span in kept.spans],
    }


def _row(job: StoredJob) -> Manifest:
    metadata, stored = job.body["metadata"], job.body.get("status", {})
    # Checking the rest would be most of a long list's time.
    status = parse(TrainJobStatus, {key: stored.get(key) for key in _LISTED})
    ending = status.ending
    reported = status.trainer_status.manifest() if status.trainer_status else {}
    return {
        "name": job.name,
        "reference": job.reference,
        "uid": job.uid,
        "deleted": job.is_deleted,
        "labels": [f"{key}={value}" for key, value in metadata.get("labels", {}).items()],
        "runtime": job.body["spec"]["runtimeRef"]["name"],
        "created": metadata["creationTimestamp"],
        "ended": ending and ending.last_transition_time,
        "phase": ending.type if ending else status.phase or Phase.PENDING,
        "warning": status.warning,
        "restarts": status.restarts or 0,
        "progress": reported.get("progressPercentage"),
        "secondsLeft": reported.get("estimatedRemainingSeconds"),
        "metrics": {metric["name"]: metric["value"] for metric in reported.get("metrics", [])},
    }
