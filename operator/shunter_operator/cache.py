"""The cache of watched objects, and of which TrainJobs each one wakes."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shunter.api.base import Manifest
from shunter.api.limits import parse_response
from shunter.api.names import TRAINJOB_LABEL
from shunter_operator.kinds import TRAINJOB, Kind

_REMEMBERED_DELETIONS, _REMEMBERED_WRITES = 10_000, 1000


class JobKey(NamedTuple):
    """A TrainJob's namespace and name."""

    namespace: str
    name: str


class ObjectKey(NamedTuple):
    """An object's kind, namespace and name."""

    kind: Kind
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class Entry:
    """A cached object."""

    uid: str
    version: int
    group: str
    """The name of the TrainJob whose label it has."""
    state: Any


class Cache:
    """Holds the newest known version of each object, from watches, lists and write responses."""

    def __init__(self, wake: Callable[[JobKey], None]) -> None:
        self._wake = wake
        self._entries: dict[ObjectKey, Entry] = {}
        self._groups: dict[tuple[Kind, str, str], set[ObjectKey]] = {}
        self._readers: dict[ObjectKey, set[JobKey]] = {}
        self._read_by: dict[JobKey, set[ObjectKey]] = {}
        self._deleted: OrderedDict[str, int] = OrderedDict()
        self._writes: OrderedDict[int, tuple[ObjectKey, int]] = OrderedDict()

    def put(self, kind: Kind, body: Manifest) -> None:
        key, metadata = _key_of(kind, body), body["metadata"]
        version, old = int(metadata["resourceVersion"]), self._entries.get(key)
        # Compare versions, since a watch also reports an object that lost our label as deleted.
        if version < self._deleted.get(metadata["uid"], 0) or (old and old.version >= version):
            return
        if (state := kind.project(body)) is None:
            return
        group = metadata.get("labels", {}).get(TRAINJOB_LABEL, "")
        if old:
            _discard(self._groups, (kind, key.namespace, old.group), key)
        self._entries[key] = entry = Entry(metadata["uid"], version, group, state)
        self._groups.setdefault((kind, key.namespace, group), set()).add(key)
        if not old or old.state != state:
            self._notify(key, entry)

    def put_response(self, kind: Kind, response: bytes) -> None:
        """Stores the response to one of the operator's writes, and remembers it for `has`."""
        self.put(kind, body := parse_response(response))
        version = int(body["metadata"]["resourceVersion"])
        self._writes[hash(response.rstrip())] = _key_of(kind, body), version
        if len(self._writes) > _REMEMBERED_WRITES:
            self._writes.popitem(last=False)

    def has(self, content: bytes) -> bool:
        """Whether this JSON is known to be in the cache, as the response to a recent write."""
        if not (write := self._writes.get(hash(content))):
            return False
        key, version = write
        return key in self._entries and self._entries[key].version >= version

    def remove(self, kind: Kind, body: Manifest) -> None:
        key, uid = _key_of(kind, body), body["metadata"]["uid"]
        if (entry := self._entries.get(key)) and entry.uid == uid:
            self.evict(key)
        self._deleted[uid] = int(body["metadata"]["resourceVersion"])
        if len(self._deleted) > _REMEMBERED_DELETIONS:
            self._deleted.popitem(last=False)

    def evict(self, key: ObjectKey) -> None:
        if entry := self._entries.pop(key, None):
            _discard(self._groups, (key.kind, key.namespace, entry.group), key)
            self._notify(key, entry)

    def evict_unlisted(
        self, candidates: Iterable[ObjectKey], listed: set[str], version: int
    ) -> None:
        """Evicts the candidates that a list at `version` lacks, unless they are newer than it."""
        for key in candidates:
            entry = self._entries.get(key)
            if entry and entry.uid not in listed and entry.version <= version:
                self.evict(key)

    def entry(self, key: ObjectKey) -> Entry | None:
        return self._entries.get(key)

    def train_job(self, job: JobKey) -> Manifest | None:
        entry = self._entries.get(ObjectKey(TRAINJOB, *job))
        return json.loads(entry.state) if entry else None

    def keys(self, kind: Kind) -> list[ObjectKey]:
        return [key for key in self._entries if key.kind is kind]

    def listable(self, kind: Kind) -> list[ObjectKey]:
        """Returns the keys that a list covers: not those of unlabelled objects read by name."""
        return [
            key
            for key in self.keys(kind)
            if not kind.labels or self._entries[key].group or key not in self._readers
        ]

    def group(self, kind: Kind, namespace: str, group: str) -> list[ObjectKey]:
        return list(self._groups.get((kind, namespace, group), ()))

    def children(self, kind: Kind, job: JobKey) -> list[Any]:
        keys = sorted(self.group(kind, *job), key=lambda each: each.name)
        return [self._entries[key].state for key in keys]

    def read(self, key: ObjectKey, reader: JobKey) -> Any:
        """Returns an object's state, and wakes `reader` when it appears, changes or is deleted."""
        self._readers.setdefault(key, set()).add(reader)
        self._read_by.setdefault(reader, set()).add(key)
        entry = self._entries.get(key)
        return entry and entry.state

    def reads(self, reader: JobKey) -> list[ObjectKey]:
        return list(self._read_by.get(reader, ()))

    def forget_reads(self, reader: JobKey) -> None:
        for key in self._read_by.pop(reader, ()):
            _discard(self._readers, key, reader)

    def _notify(self, key: ObjectKey, entry: Entry) -> None:
        if owner := key.name if key.kind is TRAINJOB else entry.group:
            self._wake(JobKey(key.namespace, owner))
        for reader in self._readers.get(key, ()):
            self._wake(reader)


def _discard(sets: dict[Any, set[Any]], key: object, member: object) -> None:
    """Removes a member from `sets[key]`, and the key too once its set is empty."""
    sets[key].discard(member)
    if not sets[key]:
        del sets[key]


def _key_of(kind: Kind, body: Manifest) -> ObjectKey:
    return ObjectKey(kind, body["metadata"].get("namespace", ""), body["metadata"]["name"])
