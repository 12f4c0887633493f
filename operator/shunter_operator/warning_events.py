"""The Warning events that say why a job's Job has no pods, its pod waits or its PVC is unbound.

Events have no labels, so a watch would bring the whole cluster's. They are listed instead, and only
in a namespace where a job is waiting.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from shunter_operator.api_server import TROUBLE, ApiServer
from shunter_operator.cache import JobKey
from shunter_operator.kinds import EVENT

log = logging.getLogger(__name__)
_REASONS = (
    "FailedCreate",
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "ProvisioningFailed",
)
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0


@dataclass
class _Namespace:
    wanted: dict[JobKey, set[str]] = field(default_factory=dict)
    """The UIDs that each job asked about in its last pass."""
    messages: dict[str, str] = field(default_factory=dict)
    asked_at: float = 0
    listed_at: float = 0

    def is_due(self, now: float) -> bool:
        """A job may wait for a node for days, so the lists grow rarer."""
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (now - self.asked_at) / 4))
        return now - self.listed_at >= pause


class WarningEvents:
    def __init__(self, api: ApiServer, wake: Callable[[JobKey], None]) -> None:
        self._api, self._wake = api, wake
        self._namespaces: dict[str, _Namespace] = {}

    def read(self, uid: str, reader: JobKey) -> str | None:
        """The newest about that object. Also wakes `reader` when there is another."""
        now = time.monotonic()
        if not (namespace := self._namespaces.get(reader.namespace)):
            namespace = self._namespaces[reader.namespace] = _Namespace(listed_at=now)
        namespace.wanted.setdefault(reader, set()).add(uid)
        namespace.asked_at = now
        return namespace.messages.get(uid)

    def forget_reads(self, reader: JobKey) -> None:
        if namespace := self._namespaces.get(reader.namespace):
            namespace.wanted.pop(reader, None)

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_SHORTEST_PAUSE / 2)
            for name, namespace in list(self._namespaces.items()):
                if not namespace.is_due(now := time.monotonic()):
                    continue
                namespace.listed_at = now
                if namespace.wanted:
                    await self._refresh(name, namespace)
                elif now - namespace.asked_at > _LONGEST_PAUSE:  # not in the midst of a pass
                    del self._namespaces[name]

    async def _refresh(self, name: str, namespace: _Namespace) -> None:
        found: list[tuple[int, str, str]] = []
        try:
            async for page in self._api.pages(EVENT.path(name), fieldSelector="type=Warning"):
                found += (
                    (
                        int(event["metadata"]["resourceVersion"]),
                        event["involvedObject"].get("uid", ""),
                        event.get("message", ""),
                    )
                    for event in page["items"]
                    if event.get("reason") in _REASONS
                )
        except TROUBLE as error:
            log.warning("cannot list the events of %s: %r", name, error)
            return
        before, namespace.messages = namespace.messages, {u: m for _, u, m in sorted(found)}
        for reader, uids in list(namespace.wanted.items()):
            if any(before.get(uid) != namespace.messages.get(uid) for uid in uids):
                self._wake(reader)
