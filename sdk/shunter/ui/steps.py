"""A job's steps, with what each reads and writes."""

from pathlib import Path

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM
from shunter.api.base import Manifest
from shunter.api.names import Role
from shunter.backends.base import StoredJob
from shunter.planning.draft import env_value
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.plan import Plan, Step

_PRODUCTS: dict[Role | None, str] = {
    Role.DATASET: "dataset",
    Role.MODEL: "model",
    Role.PREPARE: "prepared data",
    Role.TRAINER: "trained weights",
}


def steps(job: StoredJob, planned: Plan | None) -> list[Manifest]:
    """Without a plan, as when the runtime is gone, the status still names them."""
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
