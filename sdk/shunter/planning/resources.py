"""A container's requests and limits."""

import math
from decimal import Decimal

from shunter.api.core import Resources
from shunter.api.model import Manifest
from shunter.api.quantity import amount
from shunter.planning.draft import StepDraft
from shunter.planning.merge import merge_into

_TAINTS = {
    "nvidia.com/gpu": "nvidia.com/gpu",
    "nvidia.com/mig-": "nvidia.com/gpu",
    "amd.com/gpu": "amd.com/gpu",
    "aws.amazon.com/neuron": "aws.amazon.com/neuron",
}


def merge_resources(container: Manifest, wanted: Resources) -> None:
    """Key by key. Where that would put a request above its limit, the runtime's side yields."""
    resources = container.setdefault("resources", {})
    merge_into(resources, wanted.manifest())
    requests, limits = resources.get("requests", {}), resources.get("limits", {})
    for name in requests.keys() & limits.keys():
        request, limit = amount(requests[name]), amount(limits[name])
        # Kubernetes wants the two equal for a device.
        if request > limit or ("/" in name and request != limit):
            if name in (wanted.limits or {}):
                requests[name] = limits[name]
            else:
                limits[name] = requests[name]


def requested(resources: Manifest) -> dict[str, Decimal]:
    """A request outranks a limit, and a limit alone is also the request."""
    quantities = {**resources.get("limits", {}), **resources.get("requests", {})}
    return {name: amount(quantity) for name, quantity in quantities.items()}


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
