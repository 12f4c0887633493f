"""What the page's buttons do. Each answers with the job to look at next, or with a question."""

from collections.abc import Callable

from pydantic import Field

from shunter.api.base import Manifest, Model
from shunter.api.trainjob import MAX_NODES, Words
from shunter.backends.base import Backend, StoredJob
from shunter.client.deletion_guard import delete_job, only_copy
from shunter.client.resumption import resumption
from shunter.client.trainer_client import set_suspended
from shunter.ui.destinations import check_destinations
from shunter.ui.editing import edited


class Request(Model):
    uid: str
    """Of the job that the page shows. A name may have passed to another since."""
    settings: Words = Field([])
    nodes: int | None = Field(None, ge=1, le=MAX_NODES)
    discard_results: bool | None = None
    """None until the user has been asked."""
    name: str = ""
    text: str = ""


def _suspend(backend: Backend, job: StoredJob, request: Request) -> Manifest:
    set_suspended(backend, job.name, True)
    return {"name": job.name}


def _resume(backend: Backend, job: StoredJob, request: Request) -> Manifest:
    way_on = resumption(backend, job, request.settings, request.nodes)
    way_on.start()
    return {"name": way_on.name}


def _delete(backend: Backend, job: StoredJob, request: Request) -> Manifest:
    if request.discard_results is None and (place := only_copy(backend, job)):
        return {"onlyCopy": place}
    delete_job(backend, job, request.discard_results)
    return {}


def _run_again(backend: Backend, job: StoredJob, request: Request) -> Manifest:
    submission = backend.successor(job, edited(job, request.name, request.text))
    check_destinations(backend, job, submission)
    backend.submit(submission)
    return {"name": submission.job.name}


ACTIONS: dict[str, Callable[[Backend, StoredJob, Request], Manifest]] = {
    "suspend": _suspend,
    "resume": _resume,
    "delete": _delete,
    "run-again": _run_again,
}
