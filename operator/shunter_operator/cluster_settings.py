"""The cluster's StorageClasses and a namespace's ID ranges, which plans are fitted to."""

import asyncio
import logging
import time
from collections.abc import Sequence

from shunter.api.base import Manifest
from shunter.planning.pod_user import wants_default_user, with_default_user
from shunter_operator.api_server import ApiError, ApiServer

log = logging.getLogger(__name__)
_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_FRESH_SECONDS = 30


class StorageClasses:
    """Listed on demand. They are few, and seldom change."""

    def __init__(self, api: ApiServer) -> None:
        self._api, self._lock = api, asyncio.Lock()
        self._classes: Sequence[Manifest] = ()
        self._stale_at = 0.0

    async def get(self) -> Sequence[Manifest]:
        async with self._lock:
            if time.monotonic() >= self._stale_at:
                try:
                    self._classes = (await self._api.request("GET", _CLASSES))["items"]
                except ApiError as error:
                    # Without them, the first steps run on the trainer's nodes, which is safe.
                    log.warning("cannot list storage classes: %r", error)
                self._stale_at = time.monotonic() + _FRESH_SECONDS
        return self._classes


async def with_namespace_user(api: ApiServer, job: Manifest) -> Manifest:
    if not wants_default_user(job):
        return job
    namespace = await api.request("GET", f"/api/v1/namespaces/{job['metadata']['namespace']}")
    return with_default_user(job, namespace["metadata"].get("annotations", {}))
