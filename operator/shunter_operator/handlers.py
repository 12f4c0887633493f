"""The kopf handlers. They fill the cache, and our own queue reconciles from there.

There are only `on.event` handlers, because every other kind writes to the object or adds a
finalizer, and because kopf cannot wake a TrainJob for an event of one of its children.
"""

from typing import Any

import kopf

from shunter_operator.api_server import PAGE_SIZE
from shunter_operator.controller import Controller
from shunter_operator.kinds import WATCHED, Kind

# The server ends each watch itself, so one that is silent for longer is dead.
_WATCH_SECONDS = 60


class _NoDiffBase(kopf.DiffBaseStorage):
    """A diff base storage that does nothing. Only change handlers need one, and it is slow."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, memo: Any, **_: Any) -> None:
    settings.posting.enabled = False  # Events follow a status write, so the writer posts them
    settings.scanning.disabled = True  # or kopf needs the right to watch namespaces and CRDs
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.persistence.progress_storage = kopf.MultiProgressStorage([])
    settings.process.ultimate_exiting_timeout = 30
    settings.queueing.idle_timeout = 1
    settings.networking.request_timeout = None  # a standby's first list waits for the Lease
    settings.networking.error_backoffs = [0.25, 0.5, 1, 2, 4, 8]
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.connect_timeout = 5
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.inactivity_timeout = _WATCH_SECONDS + 10
    # Filter on the server: a decorator's own filter would still download every pod of the cluster.
    for kind in (kind for kind in WATCHED if kind.labels):
        settings.watching.label_selectors[kind.resource] = kind.labels
    _controller(memo).start()


@kopf.on.login()
async def log_in(memo: Any, **_: Any) -> kopf.AiohttpSession:
    controller = _controller(memo)
    session = controller.watches.session()
    return kopf.AiohttpSession(server=controller.api.url, aiohttp_session=session)


@kopf.on.probe(id="leader")
async def is_leader(memo: Any, **_: Any) -> bool:
    return _controller(memo).is_leader


@kopf.on.cleanup()
async def stop(memo: Any, **_: Any) -> None:
    await _controller(memo).stop()


def _watch(kind: Kind) -> None:
    @kopf.on.event(*kind.resource, id=kind.plural)
    async def changed(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
        body: Any = event["object"]
        if event["type"] == "DELETED":
            _controller(memo).cache.remove(kind, body)
        else:
            await _controller(memo).watches.take(kind, body)


def _controller(memo: Any) -> Controller:
    controller: Controller = memo.controller
    return controller


for each in WATCHED:
    _watch(each)
