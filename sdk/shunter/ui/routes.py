"""The page's JSON API, under /api."""

import threading
from collections.abc import Mapping, Sequence

from pydantic import Field

from shunter.api.base import Manifest, Model, parse
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.trainjob import MAX_NODES, Words
from shunter.backends.base import Backend, NotFound, Refused, StoredJob
from shunter.client.deletion_guard import delete_job, only_copy
from shunter.client.resumption import resumption, set_suspended
from shunter.ui import views
from shunter.ui.logs import Logs
from shunter.ui.run_again import check_destinations, editable, edited
from shunter.ui.sanitize import secrets_of, shown

_ACTIONS = ("suspend", "resume", "delete", "run-again")


class Request(Model):
    """The body of an action, such as suspend or delete."""

    uid: str
    """The UID of the job that the page shows, as another job may have taken its name."""
    settings: Words = Field([])
    nodes: int | None = Field(None, ge=1, le=MAX_NODES)
    discard_results: bool | None = None
    """None until the user has been asked."""
    name: str = ""
    text: str = ""


def _act(backend: Backend, job: StoredJob, action: str, request: Request) -> Manifest:
    """Carry out a button's action. Return the job to show next, or a question for the user."""
    match action:
        case "suspend":
            set_suspended(backend, job.name, True)
            return {"name": job.name}
        case "resume":
            resumed = resumption(backend, job, request.settings, request.nodes)
            resumed.start()
            return {"name": resumed.name}
        case "delete":
            if request.discard_results is None and (location := only_copy(backend, job)):
                return {"onlyCopy": location}
            delete_job(backend, job, request.discard_results)
            return {}
    submission = backend.successor(job, edited(job, request.name, request.text))
    check_destinations(backend, job, submission)
    backend.submit(submission)
    return {"name": submission.job.name}


class Routes:
    """Dispatches API requests to the backends."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._places = {backend.name: backend for backend in backends}
        self.logs = Logs()
        # One action at a time, or two threads could write the same temporary file.
        self._acting = {place: threading.Lock() for place in self._places}

    def get(self, path: Sequence[str], query: Mapping[str, str]) -> object:
        match path:
            case ["api", "places"]:
                return {place: backend.place for place, backend in self._places.items()}
            case ["api", "jobs", place]:
                return views.listing(self._backend(place))
            case ["api", "jobs", place, name, *rest]:
                backend = self._backend(place)
                job = _find(backend, name, query.get("uid"))
                match rest:
                    case []:
                        return views.detail(backend, job, self.logs.failed_pod(backend, job))
                    case ["copy"]:
                        return editable(backend, job)
                    case ["logs", log]:
                        return self.logs.read(backend, job, log, query.get("after", ""))
        raise NotFound("", "there is nothing at this URL")

    def post(self, path: Sequence[str], body: object) -> object:
        match path:
            case ["api", "jobs", place, name, action] if action in _ACTIONS:
                backend, request = self._backend(place), parse(Request, body)
                with self._acting[place]:
                    job = _find(backend, name, request.uid)
                    if job.uid != request.uid:
                        raise Refused("", f'"{name}" was replaced by another job; reload the page')
                    try:
                        return _act(backend, job, action, request)
                    except InvalidInput as error:  # the message may quote a secret
                        raise InvalidInput("", shown(str(error), secrets_of(job))) from None
        raise NotFound("", "there is no such action")

    def _backend(self, place: str) -> Backend:
        if place not in self._places:
            raise NotFound("place", f"is not served here; {suggestion(place, self._places)}")
        return self._places[place]


def _find(backend: Backend, name: str, uid: str | None) -> StoredJob:
    """Find a job. `uid` keeps the page from switching to an older deleted job of its name."""
    try:
        return backend.get(name)
    except NotFound:
        return backend.find(f"{name.partition('@')[0]}@{uid}" if uid else name)
