"""Reads, merges and checks a container's resource requests and limits."""

import math
from decimal import Decimal

from shunter.api.base import Manifest
from shunter.api.core import Resources, amount
from shunter.api.errors import InvalidInput
from shunter.api.trainjob import Trainer, TrainJob
from shunter.planning.draft import StepDraft, merge_into
from shunter.planning.kueue import QUEUE_LABEL
from shunter.training.hardware import INSTANCE_LABEL, INSTANCES, Instance

_HUGE_PAGES = "hugepages-"
_TAINTS = {
    "nvidia.com/gpu": "nvidia.com/gpu",
    "nvidia.com/mig-": "nvidia.com/gpu",
    "amd.com/gpu": "amd.com/gpu",
    "aws.amazon.com/neuron": "aws.amazon.com/neuron",
}


def is_device(name: str) -> bool:
    """True for an extended resource and for huge pages, whose request must equal their limit."""
    return ("/" in name and "kubernetes.io/" not in name) or name.startswith(_HUGE_PAGES)


def complete_devices(step: StepDraft) -> None:
    """Set each device's limit to its request, and refuse what Kubernetes would refuse later."""
    for container in step.containers:
        resources = container.get("resources", {})
        amounts = requested(resources)
        field = f'step "{step.name}" container "{container["name"]}" resources'
        for name in filter(is_device, amounts):
            if name in resources.get("requests", {}):
                resources.setdefault("limits", {}).setdefault(name, resources["requests"][name])
            if amount(resources["limits"][name]) != amounts[name]:
                raise InvalidInput(field, f"the request and limit of {name} differ; give only one")
            if amounts[name] % 1:
                raise InvalidInput(field, f"{name} cannot be a fraction; use a whole number")
            if name.startswith(_HUGE_PAGES) and amounts.keys().isdisjoint(("cpu", "memory")):
                raise InvalidInput(field, f"{name} also needs cpu or memory; add one")


def merge_resources(container: Manifest, wanted: Resources) -> None:
    """Merge the job's resources in. If a request then exceeds its limit, the job's value wins."""
    resources = container.setdefault("resources", {})
    merge_into(resources, wanted.manifest())
    requests, limits = resources.get("requests", {}), resources.get("limits", {})
    for name in requests.keys() & limits.keys():
        request, limit = amount(requests[name]), amount(limits[name])
        if request > limit or (is_device(name) and request != limit):
            if name in (wanted.limits or {}):
                requests[name] = limits[name]
            else:
                limits[name] = requests[name]


def requested(resources: Manifest) -> dict[str, Decimal]:
    """Return the effective requests. A limit without a request is also the request."""
    quantities = {**resources.get("limits", {}), **resources.get("requests", {})}
    return {name: amount(quantity) for name, quantity in quantities.items()}


def requests_of(container: Manifest) -> dict[str, Decimal]:
    return requested(container.get("resources", {}))


def own_resources(trainer: Trainer) -> dict[str, Decimal]:
    """Return the effective requests of the job's `resourcesPerNode` alone."""
    return requested(trainer.resources_per_node.manifest() if trainer.resources_per_node else {})


def count_of(container: Manifest, name: str) -> int:
    return math.ceil(requests_of(container).get(name, 0))


def set_resource(container: Manifest, name: str, quantity: int | str) -> None:
    """Set a resource whose request equals its limit. 0 removes it."""
    resources = container.setdefault("resources", {})
    for side in ("requests", "limits"):
        resources.get(side, {}).pop(name, None)
    if quantity:
        resources.setdefault("limits", {})[name] = quantity


def instance_of(step: StepDraft) -> Instance | None:
    return INSTANCES.get(step.pod.get("nodeSelector", {}).get(INSTANCE_LABEL))


def gpu_count(container: Manifest) -> int:
    amounts = requests_of(container)
    return next((math.ceil(n) for name, n in amounts.items() if "gpu" in name.lower() and n), 0)


def tolerate_accelerator_taints(step: StepDraft) -> None:
    names = [name for c in step.containers for name, count in requests_of(c).items() if count]
    taints = {taint for prefix, taint in _TAINTS.items() for n in names if n.startswith(prefix)}
    for taint in sorted(taints - {entry.get("key") for entry in step.pod.get("tolerations", [])}):
        toleration = {"key": taint, "operator": "Exists", "effect": "NoSchedule"}
        step.pod.setdefault("tolerations", []).append(toleration)


def match_quota(job: TrainJob, container: Manifest, *, accepted: bool) -> None:
    """Reduce a queued trainer's resources to `resourcesPerNode`, which is all that Kueue counts.

    If that would drop one of the runtime's devices, a new job is refused, and an `accepted` job
    keeps all its resources.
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
