"""Kubernetes' strategic merge, for the fields that a patch may hold."""

from copy import deepcopy
from typing import Any

from shunter.api.base import Manifest

_LIST_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "volumeMounts": "mountPath",
}
# An entry of these has one source, so a new one replaces the old instead of joining it.
_REPLACED_ENTRIES = ("env", "volumes")


def merge_into(target: Manifest, patch: Manifest) -> None:
    """Maps merge by key, the lists above by entry, and any other value is replaced."""
    for field, value in patch.items():
        if isinstance(value, dict) and isinstance(target.get(field), dict):
            merge_into(target[field], value)
        elif isinstance(value, list) and field in _LIST_KEYS:
            _merge_entries(target.setdefault(field, []), value, field)
        else:
            target[field] = deepcopy(value)


def _merge_entries(entries: list[Manifest], patches: list[Manifest], field: str) -> None:
    key = _LIST_KEYS[field]
    by_key: dict[Any, Manifest] = {entry.get(key): entry for entry in entries}
    for patch in patches:
        if (entry := by_key.get(patch.get(key))) is None:
            entry = by_key[patch.get(key)] = {}
            entries.append(entry)
        if field in _REPLACED_ENTRIES:
            entry.clear()
        merge_into(entry, patch)
