"""Kubernetes' strategic merge, for the fields that a patch may hold."""

from typing import Any

from shunter.api.base import Manifest

# The lists that Kubernetes' strategic merge patch merges entry by entry, and their keys.
_LIST_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "volumeMounts": "mountPath",
}
# A variable or volume has exactly one source, so these entries are replaced and not merged.
_REPLACED_ENTRIES = ("env", "volumes")


def copy_json(value: Any) -> Any:
    """Deep-copy dicts and lists, in a fraction of the time that `copy.deepcopy` takes."""
    if isinstance(value, dict):
        return {key: copy_json(item) for key, item in value.items()}
    return [copy_json(item) for item in value] if isinstance(value, list) else value


def merge_into(target: Manifest, patch: Manifest) -> None:
    """Apply a strategic merge patch in place. `target` shares nothing with `patch` afterwards."""
    for field, value in patch.items():
        if isinstance(value, dict) and isinstance(target.get(field), dict):
            merge_into(target[field], value)
        elif isinstance(value, list) and field in _LIST_KEYS:
            _merge_entries(target.setdefault(field, []), value, field)
        else:
            target[field] = copy_json(value)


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
