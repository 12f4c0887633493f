"""Leader election with a Lease. A Lease does not fence, so writes still need preconditions."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from shunter.api.base import Manifest
from shunter.api.errors import BackendError
from shunter_operator.api_server import API_FAILURES, ApiServer
from shunter_operator.kinds import Kind

log = logging.getLogger(__name__)
_LEASE, _NAME = Kind("coordination.k8s.io/v1", "Lease"), "shunter-operator"
_DURATION_SECONDS, _GIVE_UP_SECONDS, _RENEW_SECONDS = 15, 10, 2
# A takeover can be late by twice this: once to see the last renewal, once to see it expire.
_RETRY_SECONDS = 1
_ANSWER_SECONDS = 4  # a request that hangs must leave time for another


class LeaderElection:
    """Acquires, renews and releases the operator's Lease."""

    def __init__(self, api: ApiServer, namespace: str, identity: str) -> None:
        self._api, self._identity = api, identity
        self._path = _LEASE.path(namespace, _NAME)
        # Clocks differ between machines, so expiry counts from when we last saw the Lease change.
        self._seen: Manifest | None = None
        self._seen_at = 0.0

    async def acquire(self) -> None:
        log.info("waiting for the Lease as %s", self._identity)
        while not await self._try():
            await asyncio.sleep(_RETRY_SECONDS)
        log.info("leading")

    async def hold(self) -> None:
        """Renews the Lease, and raises on failure before another replica can take over."""
        while True:
            try:
                async with asyncio.timeout(_GIVE_UP_SECONDS):
                    await asyncio.sleep(_RENEW_SECONDS)
                    while not await self._try():
                        await asyncio.sleep(_RETRY_SECONDS)
            except TimeoutError:
                raise BackendError("could not renew the Lease") from None

    async def release(self) -> None:
        with contextlib.suppress(*API_FAILURES):
            async with asyncio.timeout(_RENEW_SECONDS):
                lease = await self._api.find(self._path)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._api.request("PUT", self._path, lease | {"spec": {}})

    async def _try(self) -> bool:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._take()
        except API_FAILURES as error:
            log.warning("cannot write the Lease: %r", error)
            return False

    async def _take(self) -> bool:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        lease = await self._api.find(self._path)
        if lease and not self._is_free(lease["spec"]):
            return False
        await self._api.save(self._path, (lease or {"metadata": {"name": _NAME}}) | {"spec": spec})
        return True

    def _is_free(self, spec: Manifest) -> bool:
        if spec != self._seen:
            self._seen, self._seen_at = spec, time.monotonic()
        expired = time.monotonic() - self._seen_at > _DURATION_SECONDS
        return expired or spec.get("holderIdentity") in (None, "", self._identity)
