"""The JSON for the page's job list and job details."""

import os
from pathlib import Path

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM
from shunter.api.base import Manifest, parse
from shunter.api.errors import BackendError, InvalidInput
from shunter.api.names import Role
from shunter.api.redaction import secret_values, secrets_in
from shunter.api.status import Phase, TrainJobStatus
from shunter.backends.base import Backend, StoredJob
from shunter.backends.logs import with_attempts
from shunter.planning.draft import env_value
from shunter.planning.plan import Plan, Step
from shunter.planning.steps import STORAGE_URI
from shunter.protocol.evaluation import Evaluation
from shunter.ui.configuration import configuration
from shunter.ui.results import locations
from shunter.ui.sanitize import secrets_of, shown

_LISTED = ("phase", "restarts", "conditions", "trainerStatus", "warning")
_PRODUCTS: dict[Role | None, str] = {
    Role.DATASET: "dataset",
    Role.MODEL: "model",
    Role.PREPARE: "prepared data",
    Role.TRAINER: "trained weights",
}


def listing(backend: Backend) -> list[Manifest]:
    inherited = secret_values(os.environ)
    jobs = [*backend.list(), *backend.deleted_jobs()]
    return [shown(_row(job), [*secrets_in(job.body["spec"]), *inherited]) for job in jobs]


def detail(backend: Backend, job: StoredJob, failed_pod: str | None) -> object:
    status, trainer = job.status, job.body["spec"].get("trainer", {})
    planned, runtime = backend.plan_of(job), backend.runtime_of(job)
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
        "failedPod": failed_pod,
        "ranks": training.topology.processes if training else 0,
        "history": _history(backend, job),
    }
    return shown(view, secrets_of(job, runtime))


def _history(backend: Backend, job: StoredJob) -> Manifest:
    """Return the history, or the error if it cannot be read, so that the job is still shown."""
    try:
        kept = backend.history(job)
    except (InvalidInput, BackendError) as error:
        return {"series": [], "marks": [], "spans": [], "problem": str(error)}
    return {
        "series": [{"name": n, "axis": s.axis, "points": s.points} for n, s in kept.series.items()],
        "marks": [mark.model_dump() for mark in kept.marks],
        "spans": [span.model_dump() for span in kept.spans],
        "evaluation": kept.evaluation and _evaluation(kept.evaluation),
        "samples": kept.samples and kept.samples.model_dump(),
    }


def _evaluation(evaluation: Evaluation) -> Manifest:
    answers = [answer.model_dump() for answer in evaluation.answers]
    return {"scores": list(map(list, evaluation.table())), "answers": answers}


def _row(job: StoredJob) -> Manifest:
    metadata, stored = job.body["metadata"], job.body.get("status", {})
    # Validating the other fields would take most of a long list's time.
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
        "created": job.created,
        "ended": ending and ending.last_transition_time,
        "phase": ending.type if ending else status.phase or Phase.PENDING,
        "warning": status.warning,
        "restarts": status.restarts or 0,
        "progress": reported.get("progressPercentage"),
        "secondsLeft": reported.get("estimatedRemainingSeconds"),
        "metrics": {metric["name"]: metric["value"] for metric in reported.get("metrics", [])},
    }


def steps(job: StoredJob, planned: Plan | None) -> list[Manifest]:
    """Return each step's inputs and outputs. Without a plan, only their names are known."""
    done = {step.name: bool(step.succeeded) for step in job.status.jobs_status or []}
    if not planned:
        return [{"name": name, "done": done[name], "inputs": [], "outputs": []} for name in done]
    results = "results" if job.status.claim else None
    return [
        {
            "name": step.name,
            "done": done.get(step.name, False),
            "inputs": _short(_inputs(planned, step)),
            "outputs": _short(_outputs(planned, step, results)),
        }
        for step in planned.steps
        if step.jobs
    ]


def _inputs(planned: Plan, step: Step) -> list[str | None]:
    earlier = {dependency.name for dependency in step.depends_on}
    found = [
        _product(planned, other) or other.name for other in planned.steps if other.name in earlier
    ]
    resumed = _annotation(planned, RESUME_FROM) if step.role is Role.TRAINER else None
    return [env_value(step.main, STORAGE_URI), *found, resumed]


def _outputs(planned: Plan, step: Step, results: str | None) -> list[str | None]:
    if step.role is Role.EXPORTER:
        return [results, planned.export_to]
    if step.role is not Role.TRAINER:
        return [_product(planned, step)]
    return [
        _product(planned, step),
        "checkpoints" if planned.has_checkpoints else None,
        _annotation(planned, CHECKPOINTS_TO),
        None if planned.step(Role.EXPORTER) else results,
    ]


def _product(planned: Plan, step: Step) -> str | None:
    is_users_code = step.role is Role.TRAINER and not planned.has_checkpoints
    return None if is_users_code else _PRODUCTS.get(step.role)


def _annotation(planned: Plan, key: str) -> str | None:
    return (planned.job.metadata.annotations or {}).get(key)


def _short(places: list[str | None]) -> list[str]:
    home = f"{Path.home()}/"
    paths = (place.removeprefix("file://") for place in places if place)
    return [f"~/{path.removeprefix(home)}" if path.startswith(home) else path for path in paths]
