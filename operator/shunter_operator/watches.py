"""Keeps the cache true: lists each kind, then follows its changes from that very version."""

import asyncio
import logging
import time

from shunter.api.model import Manifest
from shunter.api.names import TRAINJOB_LABEL
from shunter_operator.api_server import TROUBLE, ApiError, ApiServer
from shunter_operator.cache import Cache, JobKey
from shunter_operator.kinds import CHILDREN, RUNTIMES, TRAINJOB, WATCHED, Kind

log = logging.getLogger(__name__)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8
_EXPIRED = 410
# A server that is starting says these too, so they are believed only after about a minute.
_REFUSALS, _PATIENCE = (401, 403, 404), 12
_KUBEFLOW_FINALIZER = "trainer.kubeflow.org/resource-in-use"


class Watches:
    def __init__(self, api: ApiServer, cache: Cache, namespace: str | None) -> None:
        self._api, self._cache, self._namespace = api, cache, namespace
        self._versions: dict[Kind, str] = {}

    async def list_all(self) -> None:
        """TrainJobs begin last, so that no status is older than what it speaks of.

        A list's first page fixes its moment, so the other pages of all kinds can come together.
        """
        begun = {kind: asyncio.Event() for kind in WATCHED if kind is not TRAINJOB}

        async def list_train_jobs() -> None:
            for event in begun.values():
                await event.wait()
            await self._list_anew(TRAINJOB)

        others = (self._list_anew(kind, event) for kind, event in begun.items())
        await asyncio.gather(*others, list_train_jobs())

    async def list_children(self, job: JobKey) -> None:
        for kind in CHILDREN:
            known = self._cache.group(kind, *job)
            listed = await self._list(kind, job.namespace, f"{TRAINJOB_LABEL}={job.name}")
            self._cache.evict_unlisted(known, *listed)

    async def follow(self, kind: Kind) -> None:
        """Outlasts any outage, and raises if the operator may not watch at all."""
        failures = refusals = 0
        while True:
            began = time.monotonic()
            try:
                if kind not in self._versions:
                    await self._list_anew(kind)
                await self._watch(kind)
                failures = refusals = 0
            except TROUBLE as error:
                code = error.code if isinstance(error, ApiError) else None
                refusals = refusals + 1 if code in _REFUSALS else 0
                if refusals == _PATIENCE:
                    raise
                if code == _EXPIRED:
                    self._versions.pop(kind, None)
                else:
                    log.warning("cannot watch %s: %r", kind.plural, error)
                failures = min(failures + 1, _PATIENCE)
            pause = min(_FIRST_PAUSE_SECONDS * 2**failures, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(began + pause - time.monotonic())

    async def _watch(self, kind: Kind) -> None:
        path, version = kind.path(self._namespace), self._versions[kind]
        async for change, body in self._api.changes(path, version, kind.labels, kind.fields):
            if change == "DELETED":
                self._cache.remove(kind, body)
            elif change != "BOOKMARK":
                await self._take(kind, body)
            self._versions[kind] = body["metadata"]["resourceVersion"]

    async def _list_anew(self, kind: Kind, begun: asyncio.Event | None = None) -> None:
        known = self._cache.addresses(kind)
        uids, version = await self._list(kind, self._namespace, kind.labels, begun)
        self._cache.evict_unlisted(known, uids, version)
        self._versions[kind] = str(version)

    async def _list(
        self, kind: Kind, namespace: str | None, labels: str, begun: asyncio.Event | None = None
    ) -> tuple[set[str], int]:
        uids, version = set(), 0
        async for page in self._api.pages(kind.path(namespace), labels, kind.fields):
            version = int(page["metadata"]["resourceVersion"])
            if begun:
                begun.set()
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                await self._take(kind, body)
        return uids, version

    async def _take(self, kind: Kind, body: Manifest) -> None:
        try:
            self._cache.put(kind, body)
        except Exception:  # one odd object must not stop every job
            log.exception("cannot read %s %s", kind.name, body["metadata"]["name"])
        if kind in RUNTIMES:
            await self._release(kind, body["metadata"])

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
