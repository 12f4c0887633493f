"""A container's requests and limits."""

import math
from decimal import Decimal

from shunter.api.base import Manifest
from shunter.api.core import Resources, amount
from shunter.api.errors import InvalidInput
from shunter.api.trainjob import Trainer
from shunter.planning.draft import StepDraft
from shunter.planning.merge import merge_into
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
    """A device's request is its limit too. What Kubernetes would still refuse is refused now."""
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
                raise InvalidInput(field, f"{name} cannot be shared out; use a whole number")
            if name.startswith(_HUGE_PAGES) and amounts.keys().isdisjoint(("cpu", "memory")):
                raise InvalidInput(field, f"{name} needs cpu or memory beside it; add one")


def merge_resources(container: Manifest, wanted: Resources) -> None:
    """Key by key. Where that would put a request above its limit, the runtime's side yields."""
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
    """A request outranks a limit, and a limit alone is also the request."""
    quantities = {**resources.get("limits", {}), **resources.get("requests", {})}
    return {name: amount(quantity) for name, quantity in quantities.items()}


def own_resources(trainer: Trainer) -> dict[str, Decimal]:
    """Those that the job names itself."""
    return requested(trainer.resources_per_node.manifest() if trainer.resources_per_node else {})


def count_of(container: Manifest, name: str) -> int:
    return math.ceil(requested(container.get("resources", {})).get(name, 0))


def set_resource(container: Manifest, name: str, quantity: int | str) -> None:
    """For what has a request equal to its limit. 0 removes it."""
    resources = container.setdefault("resources", {})
    for side in ("requests", "limits"):
        resources.get(side, {}).pop(name, None)
    if quantity:
        resources.setdefault("limits", {})[name] = quantity


def instance_of(step: StepDraft) -> Instance | None:
    return INSTANCES.get(step.pod.get("nodeSelector", {}).get(INSTANCE_LABEL))


def gpu_count(container: Manifest) -> int:
    amounts = requested(container.get("resources", {}))
    return next((math.ceil(n) for name, n in amounts.items() if "gpu" in name.lower() and n), 0)


def tolerate_accelerator_taints(step: StepDraft) -> None:
    names = [
        name
        for container in step.containers
        for name, count in requested(container.get("resources", {})).items()
        if count
    ]
    taints = {taint for prefix, taint in _TAINTS.items() for n in names if n.startswith(prefix)}
    for taint in sorted(taints - {entry.get("key") for entry in step.pod.get("tolerations", [])}):
        toleration = {"key": taint, "operator": "Exists", "effect": "NoSchedule"}
        step.pod.setdefault("tolerations", []).append(toleration)
