"""The last known state of each watched object, and which TrainJobs care about it."""

import json
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from shunter.api.base import Manifest
from shunter.api.names import TRAINJOB_LABEL
from shunter_operator.kinds import TRAINJOB, Kind

_REMEMBERED_DELETIONS = 10_000
K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Hashable)


class JobKey(NamedTuple):
    namespace: str
    name: str


class Uri(NamedTuple):
    kind: Kind
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class Entry:
    uid: str
    version: int
    group: str
    """The name of the TrainJob whose label it has."""
    state: Any


class Index(Generic[K, V]):
    """Sets by key, which hold on to no key whose set is empty."""

    def __init__(self) -> None:
        self._sets: dict[K, set[V]] = {}

    def __getitem__(self, key: K) -> list[V]:
        return list(self._sets.get(key, ()))

    def add(self, key: K, value: V) -> None:
        self._sets.setdefault(key, set()).add(value)

    def discard(self, key: K, value: V) -> None:
        self._sets.get(key, set()).discard(value)
        if not self._sets.get(key, True):
            del self._sets[key]


class Cache:
    """Watches, lists and the answers to writes all feed it, in any order. The newest wins."""

    def __init__(self, wake: Callable[[JobKey], None]) -> None:
        self._wake = wake
        self._entries: dict[Uri, Entry] = {}
        self._groups: Index[tuple[Kind, str, str], Uri] = Index()
        self._readers: Index[Uri, JobKey] = Index()
        self._read_by: Index[JobKey, Uri] = Index()
        self._deleted: OrderedDict[str, int] = OrderedDict()

    def put(self, kind: Kind, body: Manifest) -> None:
        address, metadata = _address(kind, body), body["metadata"]
        version, old = int(metadata["resourceVersion"]), self._entries.get(address)
        # By version, since an object that only lost our label also leaves the watch as deleted.
        if version < self._deleted.get(metadata["uid"], 0) or (old and old.version >= version):
            return
        if (state := kind.project(body)) is None:
            return
        group = metadata.get("labels", {}).get(TRAINJOB_LABEL, "")
        if old:
            self._groups.discard((kind, address.namespace, old.group), address)
        self._entries[address] = entry = Entry(metadata["uid"], version, group, state)
        self._groups.add((kind, address.namespace, group), address)
        if not old or old.state != state:
            self._notify(address, entry)

    def remove(self, kind: Kind, body: Manifest) -> None:
        address, uid = _address(kind, body), body["metadata"]["uid"]
        if (entry := self._entries.get(address)) and entry.uid == uid:
            self.evict(address)
        self._deleted[uid] = int(body["metadata"]["resourceVersion"])
        if len(self._deleted) > _REMEMBERED_DELETIONS:
            self._deleted.popitem(last=False)

    def evict(self, address: Uri) -> None:
        if entry := self._entries.pop(address, None):
            self._groups.discard((address.kind, address.namespace, entry.group), address)
            self._notify(address, entry)

    def evict_unlisted(self, candidates: Iterable[Uri], listed: set[str], version: int) -> None:
        """What a list at `version` lacks has been deleted, unless it is newer than the list."""
        for address in candidates:
            entry = self._entries.get(address)
            if entry and entry.uid not in listed and entry.version <= version:
                self.evict(address)

    def entry(self, address: Uri) -> Entry | None:
        return self._entries.get(address)

    def train_job(self, job: JobKey) -> Manifest | None:
        entry = self._entries.get(Uri(TRAINJOB, *job))
        return json.loads(entry.state) if entry else None

    def addresses(self, kind: Kind) -> list[Uri]:
        return [address for address in self._entries if address.kind is kind]

    def listable(self, kind: Kind) -> list[Uri]:
        """All but those that lack the kind's label, and that a job has read by name."""
        return [
            address
            for address in self.addresses(kind)
            if not kind.labels or self._entries[address].group or not self._readers[address]
        ]

    def group(self, kind: Kind, namespace: str, group: str) -> list[Uri]:
        return self._groups[kind, namespace, group]

    def children(self, kind: Kind, job: JobKey) -> list[Any]:
        addresses = sorted(self.group(kind, *job), key=lambda address: address.name)
        return [self._entries[address].state for address in addresses]

    def read(self, address: Uri, reader: JobKey) -> Any:
        """Also wakes `reader` when that object appears, changes or goes."""
        self._readers.add(address, reader)
        self._read_by.add(reader, address)
        entry = self._entries.get(address)
        return entry and entry.state

    def reads(self, reader: JobKey) -> list[Uri]:
        return self._read_by[reader]

    def forget_reads(self, reader: JobKey) -> None:
        for address in self._read_by[reader]:
            self._readers.discard(address, reader)
            self._read_by.discard(reader, address)

    def _notify(self, address: Uri, entry: Entry) -> None:
        if owner := address.name if address.kind is TRAINJOB else entry.group:
            self._wake(JobKey(address.namespace, owner))
        for reader in self._readers[address]:
            self._wake(reader)


@dataclass(frozen=True)
class Lookup:
    """A function as the `ByName` that `Observed` takes."""

    find: Callable[[str], Any]

    def get(self, key: str, /) -> Any:
        return self.find(key)


def _address(kind: Kind, body: Manifest) -> Uri:
    return Uri(kind, body["metadata"].get("namespace", ""), body["metadata"]["name"])
