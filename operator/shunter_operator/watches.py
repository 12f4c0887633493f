"""Keeps the cache true across kopf's lists, so that no deletion is lost when a watch expires."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import NoReturn

from shunter.api.base import Manifest
from shunter.api.names import TRAINJOB_LABEL
from shunter_operator.api_server import TROUBLE, ApiServer
from shunter_operator.cache import Cache, JobKey, Uri
from shunter_operator.kinds import CHILDREN, RUNTIMES, TRAINJOB, WATCHED, Kind

log = logging.getLogger(__name__)
_KUBEFLOW_FINALIZER = "trainer.kubeflow.org/resource-in-use"


@dataclass
class _List:
    """A list of one kind, which is under way or done."""

    known: list[Uri] = field(default_factory=list)
    uids: set[str] = field(default_factory=set)
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Watches:
    def __init__(self, api: ApiServer, cache: Cache, namespace: str | None) -> None:
        self._api, self._cache = api, cache
        self._kinds = {kind.path(namespace): kind for kind in WATCHED}
        self._lists = {kind: _List() for kind in WATCHED}
        self._may_list = asyncio.Event()
        self._refusals: asyncio.Queue[Exception] = asyncio.Queue()

    def kind_at(self, path: str) -> Kind | None:
        """The server's own URL may have a path, as behind Rancher."""
        return next((kind for own, kind in self._kinds.items() if path.endswith(own)), None)

    def give_up(self, error: Exception) -> None:
        self._refusals.put_nowait(error)

    async def until_refused(self) -> NoReturn:
        """Raises once the API server will not let the operator list or watch."""
        raise await self._refusals.get()

    async def discovered(self) -> None:
        """Waits until kopf has found every kind on the API server."""
        for each in self._lists.values():
            await each.asked.wait()

    async def fill_cache(self) -> None:
        """Lets kopf list, which a standby does not, and waits until it has."""
        self._may_list.set()
        for each in self._lists.values():
            await each.done.wait()

    async def begin_list(self, kind: Kind) -> None:
        """TrainJobs begin last, so that no status is older than what it speaks of."""
        (own := self._lists[kind]).asked.set()
        await self._may_list.wait()
        for other in self._lists.values() if kind is TRAINJOB else ():
            if other is not own:
                await other.begun.wait()
        own.known, own.uids = self._cache.listable(kind), set()

    async def take_page(self, kind: Kind, page: Manifest) -> None:
        (own := self._lists[kind]).begun.set()
        own.uids |= await self._take_items(kind, page)
        if not page["metadata"].get("continue"):
            self._cache.evict_unlisted(own.known, own.uids, _version(page))
            own.known, own.uids = [], set()
            own.done.set()

    async def list_children(self, job: JobKey) -> None:
        for kind in CHILDREN:
            known, uids, version = self._cache.group(kind, *job), set[str](), 0
            labels = f"{TRAINJOB_LABEL}={job.name}"
            async for page in self._api.pages(kind.path(job.namespace), labelSelector=labels):
                uids |= await self._take_items(kind, page)
                version = _version(page)
            self._cache.evict_unlisted(known, uids, version)

    async def take(self, kind: Kind, body: Manifest) -> None:
        try:
            self._cache.put(kind, body)
        except Exception:  # one odd object must not stop every job
            log.exception("cannot read %s %s", kind.name, body["metadata"]["name"])
        if kind in RUNTIMES:
            await self._release(kind, body["metadata"])

    async def _take_items(self, kind: Kind, page: Manifest) -> set[str]:
        for body in page["items"]:
            await self.take(kind, body)
        return {body["metadata"]["uid"] for body in page["items"]}

    async def _release(self, kind: Kind, metadata: Manifest) -> None:
        """Nothing else is left to remove Kubeflow's finalizer, and jobs have their snapshots."""
        if _KUBEFLOW_FINALIZER in metadata.get("finalizers", []):
            rest = [name for name in metadata["finalizers"] if name != _KUBEFLOW_FINALIZER]
            changes = {"finalizers": rest, "resourceVersion": metadata["resourceVersion"]}
            try:
                path = kind.path(metadata.get("namespace"), metadata["name"])
                await self._api.patch(path, {"metadata": changes})
            except TROUBLE as error:
                log.warning(
                    "cannot remove Kubeflow's finalizer from %s: %r", metadata["name"], error
                )


def _version(page: Manifest) -> int:
    return int(page["metadata"]["resourceVersion"])
