"""What Kueue writes on a TrainJob, and how it counts a TrainJob's resources."""

from copy import deepcopy

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.trainjob import TrainJob
from shunter.planning.resources import is_device, requested

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# Kueue replaces this scheduling gate with a selector for the node that it has chosen.
TOPOLOGY_GATE = "kueue.x-k8s.io/topology"
_MANAGER = "kueue.x-k8s.io/manager"
_POD_SET_LABEL = "kueue.x-k8s.io/podset"
_OF_ONE_WORKLOAD = [
    f"kueue.x-k8s.io/{name}"
    for name in (
        "prebuilt-workload-name",
        "multikueue-origin",
        "multikueue-origin-uid",
        "trainjob-override-idx",
    )
]


def is_kueues(entry: Manifest) -> bool:
    """For an entry of `runtimePatches` or, up to Kueue 0.16, of `podTemplateOverrides`."""
    labels = entry.get("metadata", {}).get("labels", {})
    return entry.get("manager") == _MANAGER or _POD_SET_LABEL in labels


def without_admission(job: Manifest) -> Manifest:
    """A copy of a TrainJob without what Kueue added to it. Its queue and priority stay."""
    result = deepcopy(job)
    for field in ("runtimePatches", "podTemplateOverrides"):
        if kept := [entry for entry in result["spec"].pop(field, []) if not is_kueues(entry)]:
            result["spec"][field] = kept
    for field in ("labels", "annotations"):
        for key in _OF_ONE_WORKLOAD:
            result["metadata"].get(field, {}).pop(key, None)
    return result


def match_quota(job: TrainJob, container: Manifest, *, accepted: bool) -> None:
    """Gives a queued job's trainer only what `resourcesPerNode` names, since Kueue counts that.

    `container` has the resources merged with the runtime's. Losing one of its devices would
    change the training, so a new job is refused then, and an `accepted` one keeps them all.
    """
    wanted = job.spec.trainer and job.spec.trainer.resources_per_node
    if QUEUE_LABEL not in (job.metadata.labels or {}) or not wanted:
        return
    own, merged = wanted.manifest(), container["resources"]
    if not (named := requested(own)):
        return
    quantities = merged.get("limits", {}) | merged.get("requests", {})
    missing = [
        f"{name}: {quantities[name]}"
        for name, count in requested(merged).items()
        if count and is_device(name) and name not in named
    ]
    if missing and not accepted:
        problem = "Kueue counts this in place of the runtime's resources, so it must name them all"
        fix = f"add {', '.join(missing)} to its limits, or 0 to go without"
        raise InvalidInput("spec.trainer.resourcesPerNode", f"{problem}; {fix}")
    if not missing:
        for side in ("requests", "limits"):
            kept = own.get(side, {}).keys() & merged.get(side, {}).keys()
            merged[side] = {name: merged[side][name] for name in sorted(kept)}
        container["resources"] = {field: value for field, value in merged.items() if value}
