"""Recognizes and removes what Kueue adds to a TrainJob when it admits it."""

from copy import deepcopy

from shunter.api.base import Manifest

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# Kueue replaces this scheduling gate with a selector for the node that it has chosen.
TOPOLOGY_GATE = "kueue.x-k8s.io/topology"
_MANAGER = "kueue.x-k8s.io/manager"
_POD_SET_LABEL = "kueue.x-k8s.io/podset"
_WORKLOAD_KEYS = (
    "kueue.x-k8s.io/prebuilt-workload-name",
    "kueue.x-k8s.io/multikueue-origin",
    "kueue.x-k8s.io/multikueue-origin-uid",
    "kueue.x-k8s.io/trainjob-override-idx",
)


def is_from_kueue(entry: Manifest) -> bool:
    """True if Kueue wrote this `runtimePatches` or (up to 0.16) `podTemplateOverrides` entry."""
    labels = entry.get("metadata", {}).get("labels", {})
    return entry.get("manager") == _MANAGER or _POD_SET_LABEL in labels


def without_admission(job: Manifest) -> Manifest:
    """Return a copy of a TrainJob without Kueue's additions. Its queue and priority stay."""
    result = deepcopy(job)
    for field in ("runtimePatches", "podTemplateOverrides"):
        if kept := [entry for entry in result["spec"].pop(field, []) if not is_from_kueue(entry)]:
            result["spec"][field] = kept
    for field in ("labels", "annotations"):
        for key in _WORKLOAD_KEYS:
            result["metadata"].get(field, {}).pop(key, None)
    return result
