"""The operator's writes. Each is guarded, because caches lag and names are reused."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime

from shunter.api.base import Manifest, parse
from shunter.api.names import API_VERSION
from shunter.api.status import TrainJobStatus, timestamp
from shunter.lifecycle.actions import (
    Action,
    Apply,
    Create,
    Delete,
    PatchClaim,
    SetProcessCount,
    StopPod,
    SuspendJob,
    waves,
)
from shunter.lifecycle.events import Announcement, public_message
from shunter.lifecycle.observed import STOPPED_ANNOTATION, child_state
from shunter.planning.progress import is_trainer, with_reporting
from shunter.protocol.history import stamped
from shunter_operator.api_server import TROUBLE, ApiError, ApiServer
from shunter_operator.cache import Cache, JobKey
from shunter_operator.cluster_settings import with_namespace_user
from shunter_operator.kinds import BY_NAME, CLAIM, EVENT, JOB, POD, TRAINJOB, Kind
from shunter_operator.progress.endpoint import Endpoint

_MANAGER = "shunter"


class NameTaken(ApiError):
    """An object of that name exists, and is not the job's."""


class Writer:
    """Answers go into the cache at once, so that no decision is made without them."""

    def __init__(self, api: ApiServer, cache: Cache, endpoint: Endpoint | None) -> None:
        self._api, self._cache, self._endpoint = api, cache, endpoint

    async def write_status(self, job: Manifest, status: TrainJobStatus) -> None:
        metadata = {key: job["metadata"][key] for key in ("name", "uid", "resourceVersion")}
        pods = self._cache.children(POD, JobKey(job["metadata"]["namespace"], metadata["name"]))
        activities = {
            pod.step: pod.report.activity
            for pod in pods
            if pod.report and pod.trainjob_uid == metadata["uid"]
        }
        before = parse(TrainJobStatus, job.get("status", {}))
        status = stamped(before, status, activities, datetime.now(UTC))
        body = {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": metadata}
        path = f"{TRAINJOB.path(job['metadata']['namespace'], metadata['name'])}/status"
        written = await self._api.request("PUT", path, body | {"status": status.manifest()})
        self._cache.put(TRAINJOB, written)

    async def announce(self, job: Manifest, news: Announcement) -> None:
        path = EVENT.path(job["metadata"]["namespace"])
        with contextlib.suppress(*TROUBLE):  # the status has it already
            await self._api.send("POST", path, event_about(job, news))

    async def carry_out(
        self, job: Manifest, actions: Sequence[Action]
    ) -> tuple[Action, ApiError] | None:
        """Stops at the first that the API server refuses, and returns it."""
        for wave in waves(actions):
            # Each is awaited whatever befalls the others, so that no write outlives its pass.
            writes = (self._act(job, action) for action in wave)
            outcomes = await asyncio.gather(*writes, return_exceptions=True)
            for action, outcome in zip(wave, outcomes, strict=True):
                if isinstance(outcome, ApiError):
                    return action, outcome
                if outcome:
                    raise outcome
        return None

    async def _act(self, job: Manifest, action: Action) -> None:
        namespace = job["metadata"]["namespace"]
        match action:
            case Create(manifest):
                kind = BY_NAME[manifest["kind"]]
                path = kind.path(namespace)
                if kind is JOB:
                    manifest = await with_namespace_user(self._api, manifest)
                    manifest = await self._with_the_endpoint(manifest)
                created = await self._api.request("POST", path, manifest, fieldValidation="Strict")
                self._cache.put(kind, created)
            case Apply(manifest):
                await self._apply(namespace, manifest)
            case Delete(kind_name, name, uid):
                options: Manifest = {
                    "preconditions": {"uid": uid},
                    "propagationPolicy": "Background",
                }
                if kind_name == "Pod":  # only ever one that is stuck terminating
                    options["gracePeriodSeconds"] = 0
                await self._api.request("DELETE", BY_NAME[kind_name].path(namespace, name), options)
            case SuspendJob(name, uid):
                changes = {"metadata": {"uid": uid}, "spec": {"suspend": True}}
                self._cache.put(JOB, await self._api.patch(JOB.path(namespace, name), changes))
            case StopPod(name, uid):
                mark = {"uid": uid, "annotations": {STOPPED_ANNOTATION: "true"}}
                stop = {"metadata": mark, "spec": {"activeDeadlineSeconds": 1}}
                self._cache.put(POD, await self._api.patch(POD.path(namespace, name), stop))
            case PatchClaim(name, metadata):
                claim = await self._api.patch(CLAIM.path(namespace, name), {"metadata": metadata})
                self._cache.put(CLAIM, claim)
            case SetProcessCount(count):
                guard = {"uid": job["metadata"]["uid"]}
                path = TRAINJOB.path(namespace, job["metadata"]["name"])
                edit = {"metadata": guard, "spec": {"trainer": {"numProcPerNode": count}}}
                self._cache.put(TRAINJOB, await self._api.patch(path, edit))

    async def _with_the_endpoint(self, job: Manifest) -> Manifest:
        if self._endpoint and is_trainer(job):
            await self._endpoint.authority.publish(job["metadata"]["namespace"])
        return with_reporting(job, self._endpoint.address if self._endpoint else None)

    async def _apply(self, namespace: str, manifest: Manifest) -> None:
        kind = Kind(manifest["apiVersion"], manifest["kind"])
        name = manifest["metadata"]["name"]
        if existing := await self._api.find(path := kind.path(namespace, name)):
            (owner,) = manifest["metadata"]["ownerReferences"]
            if child_state(existing).owner_uid != owner["uid"]:
                problem = f'{kind.name} "{name}" exists and is not this job\'s'
                raise NameTaken(403, f"{problem}; rename the job, or it goes on once that is gone")
            guard = {"uid": existing["metadata"]["uid"]}
            await self._api.patch(path, {"metadata": guard, "spec": manifest["spec"]})
            return
        try:
            await self._api.request("POST", kind.path(namespace), manifest)
        except ApiError as error:
            if error.code != 404:
                raise
            problem = f"the cluster has no {kind.api_version} {kind.name}"
            raise ApiError(404, f"{problem}; install its scheduler, and the job goes on") from None


def event_about(job: Manifest, news: Announcement) -> Manifest:
    identity = {key: job["metadata"][key] for key in ("name", "namespace", "uid")}
    now = timestamp(datetime.now(UTC))
    return {
        "apiVersion": EVENT.api_version,
        "kind": EVENT.name,
        "metadata": {"generateName": f"{identity['name']}-"},
        "involvedObject": {"apiVersion": API_VERSION, "kind": "TrainJob", **identity},
        "type": news.type,
        "reason": news.reason,
        "message": public_message(news.reason, news.message),
        "source": {"component": _MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
