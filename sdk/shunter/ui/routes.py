"""What each address under /api answers."""

import threading
from collections.abc import Mapping, Sequence

from shunter.api.base import parse
from shunter.api.errors import InvalidInput, suggestion
from shunter.backends.base import Backend, NotFound, Refused, StoredJob
from shunter.backends.local.backend import LocalBackend
from shunter.client.deletion_guard import find_job
from shunter.ui import views
from shunter.ui.actions import ACTIONS, Request
from shunter.ui.editing import editable
from shunter.ui.logs import Logs
from shunter.ui.shown import secrets_of, shown


class Routes:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self._places = {"local" if isinstance(b, LocalBackend) else "cluster": b for b in backends}
        self.logs = Logs()
        # Two threads would write a local run's file under one temporary name.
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
                        return views.detail(backend, job)
                    case ["copy"]:
                        return editable(backend, job)
                    case ["logs", log]:
                        return self.logs.read(backend, job, log, query.get("after", ""))
        raise NotFound("", "there is nothing at this address")

    def post(self, path: Sequence[str], body: object) -> object:
        match path:
            case ["api", "jobs", place, name, action] if action in ACTIONS:
                backend, request = self._backend(place), parse(Request, body)
                with self._acting[place]:
                    job = _find(backend, name, request.uid)
                    if job.uid != request.uid:
                        raise Refused("", f'"{name}" is another job by now; look at it again')
                    try:
                        return ACTIONS[action](backend, job, request)
                    except InvalidInput as error:  # it may quote a setting
                        raise InvalidInput("", shown(str(error), secrets_of(job))) from None
        raise NotFound("", "there is no such action")

    def _backend(self, place: str) -> Backend:
        if place not in self._places:
            raise NotFound("place", f"is not served here; {suggestion(place, self._places)}")
        return self._places[place]


def _find(backend: Backend, name: str, uid: str | None) -> StoredJob:
    """A page that has shown the job `uid` must not pass to an older, deleted one of its name."""
    try:
        return backend.job(name)
    except NotFound:
        return find_job(backend, f"{name.partition('@')[0]}@{uid}" if uid else name)
