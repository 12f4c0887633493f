"""Gathers the facts about one TrainJob, from the cache where that is safe."""

import asyncio
from dataclasses import replace
from typing import Any

from shunter.api.base import Manifest, parse
from shunter.api.status import TrainJobStatus
from shunter.lifecycle.failure import LOG_BYTES, LOG_LINES, pods_to_read
from shunter.lifecycle.observed import Observed, PodState, Refusal
from shunter.lifecycle.reconcile import claims_to_read
from shunter.planning.snapshot import snapshot_name
from shunter_operator.api_server import TROUBLE, ApiServer
from shunter_operator.cache import Cache, JobKey, Lookup, Uri
from shunter_operator.cluster_settings import StorageClasses
from shunter_operator.kinds import BY_NAME, CLAIM, JOB, POD, SERVICE, SNAPSHOT, Kind, is_object_name
from shunter_operator.warning_events import WarningEvents

_LOG_SECONDS = 5


class Observer:
    def __init__(self, api: ApiServer, cache: Cache, events: WarningEvents) -> None:
        self._api, self._cache, self._events = api, cache, events
        self._storage_classes = StorageClasses(api)

    def forget_reads(self, key: JobKey) -> None:
        self._cache.forget_reads(key)
        self._events.forget_reads(key)

    async def refresh_unwatched(self, key: JobKey, fresh: set[str]) -> bool:
        """Reads the PVCs that the job has asked for and that no watch brings, as they are not ours.

        `fresh` has those that this pass has read already. Returns whether any was out of date.
        """
        reads = [a for a in self._cache.reads(key) if a.kind is CLAIM and a.name not in fresh]
        entries = {address: self._cache.entry(address) for address in reads}
        unwatched = {a: entry for a, entry in entries.items() if not entry or not entry.group}
        await self._refresh_claims(key, {address.name for address in unwatched}, fresh)
        return any(self._cache.entry(address) is not old for address, old in unwatched.items())

    async def live_runtime(self, key: JobKey, body: Manifest, fresh: set[str]) -> Manifest | None:
        """Reads, from the API server, what a job without a snapshot is about to be bound to."""
        reference = body["spec"]["runtimeRef"]
        kind = BY_NAME[reference["kind"]]
        if not is_object_name(reference["name"]):
            return None
        self._cache.read(
            Uri(kind, key.namespace if kind.namespaced else "", reference["name"]), key
        )
        likely = claims_to_read(body, None)
        runtime, _ = await asyncio.gather(
            self._api.find(kind.path(key.namespace, reference["name"])),
            self._refresh_claims(key, likely, fresh),
        )
        await self._refresh_claims(key, claims_to_read(body, runtime) - likely, fresh)
        return runtime

    async def _refresh_claims(self, key: JobKey, names: set[str], fresh: set[str]) -> None:
        fresh |= names
        await asyncio.gather(*(self.refresh(Uri(CLAIM, key.namespace, n)) for n in names))

    async def refresh(self, address: Uri) -> None:
        known = self._cache.entry(address)
        if body := await self._api.find(address.kind.path(address.namespace, address.name)):
            self._cache.put(address.kind, body)
        elif self._cache.entry(address) is known:  # else a watch has brought a newer one meanwhile
            self._cache.evict(address)

    async def observe(
        self, key: JobKey, body: Manifest, strangers: set[Uri], refusal: Refusal | None
    ) -> Observed:
        """`strangers` have names that the job wants, but not the label that we watch."""
        storage_classes = await self._storage_classes.get()
        jobs = [
            *self._cache.children(JOB, key),
            *(self._read(JOB, key, address.name) for address in strangers if address.kind is JOB),
        ]
        observed = Observed(
            status=parse(TrainJobStatus, body.get("status", {})),
            jobs={job.name: job for job in jobs if job},
            pods=self._cache.children(POD, key),
            claims=Lookup(lambda name: self._read(CLAIM, key, name)),
            services=Lookup(lambda name: self._read(SERVICE, key, name)),
            own_claims=self._cache.children(CLAIM, key),
            own_services=self._cache.children(SERVICE, key),
            snapshot=self._read(SNAPSHOT, key, snapshot_name(key.name)),
            warnings=Lookup(lambda uid: self._events.read(uid, key)),
            refusal=refusal,
            storage_classes=storage_classes,
        )
        if not (failed := pods_to_read(observed)):
            return observed
        logs = await asyncio.gather(*(self._log_tail(key.namespace, pod) for pod in failed))
        by_uid = {pod.uid: log for pod, log in zip(failed, logs, strict=True)}
        return replace(
            observed, pods=[replace(p, log=by_uid.get(p.uid, "")) for p in observed.pods]
        )

    def _read(self, kind: Kind, key: JobKey, name: str) -> Any:
        return self._cache.read(Uri(kind, key.namespace, name), key)

    async def _log_tail(self, namespace: str, pod: PodState) -> str:
        assert pod.exit
        query: dict[str, str | int] = {
            "container": pod.exit.container,
            "previous": str(pod.exit.restarted).lower(),
            "tailLines": LOG_LINES,
            "limitBytes": LOG_BYTES,
        }
        try:
            async with asyncio.timeout(_LOG_SECONDS):
                log = await self._api.send(
                    "GET", f"{POD.path(namespace, pod.name)}/log", None, query
                )
        except TROUBLE:
            return ""  # its node may be gone; the exit code still says something
        return log.decode(errors="replace")
