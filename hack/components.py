"""The kustomize components that fit the shipped runtimes to an EC2 instance type."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import yaml

from shunter.api.base import Manifest
from shunter.training.hardware import EFA, HUGE_PAGES, INSTANCE_LABEL, INSTANCES, NEURON

_GPU = "nvidia.com/gpu"
_GPU_NODES = {"p4d": "p4d.24xlarge", "p5": "p5.48xlarge", "p5en": "p5en.48xlarge"}
_TRN2 = "trn2.48xlarge"
_HUGE_PAGES_MIB = 5120  # for a whole node, as in AWS's samples

Changes = dict[str, object]
"""Values, by their JSON pointer within the trainer's pod."""


def components(runtimes: Mapping[str, str]) -> dict[str, Manifest]:
    parsed = {name: yaml.safe_load(text) for name, text in runtimes.items()}
    return {
        **{
            name: _component(parsed, _GPU, partial(_on_gpu_node, instance))
            for name, instance in _GPU_NODES.items()
        },
        "trn2": _component(parsed, NEURON, _on_trn2),
        "neuron-scheduler": _component(parsed, NEURON, lambda _: {"schedulerName": "my-scheduler"}),
    }


def _on_gpu_node(name: str, gpus: int) -> Changes:
    instance = INSTANCES[name]
    return {
        "nodeSelector": {INSTANCE_LABEL: name},
        _resource("limits", EFA): math.ceil(instance.efa * gpus / instance.devices),
        _resource("limits", HUGE_PAGES): f"{_HUGE_PAGES_MIB * gpus // instance.devices}Mi",
    }


def _on_trn2(chips: int) -> Changes:
    return {
        "nodeSelector": {INSTANCE_LABEL: _TRN2},
        _resource("limits", EFA): INSTANCES[_TRN2].efa * chips // INSTANCES[_TRN2].devices,
        _resource("limits", "memory"): "1800Gi",
        _resource("requests", "memory"): "1800Gi",
        _resource("requests", "cpu"): 128,
    }


def _resource(side: str, name: str) -> str:
    return f"containers/0/resources/{side}/{name.replace('/', '~1')}"


def _component(
    runtimes: Mapping[str, Manifest], device: str, changes: Callable[[int], Changes]
) -> Manifest:
    """Build a component with one JSON patch for each step position and device count."""
    groups: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, runtime in runtimes.items():
        for index, step in enumerate(runtime["spec"]["template"]["spec"]["replicatedJobs"]):
            container = step["template"]["spec"]["template"]["spec"]["containers"][0]
            if count := container["resources"]["limits"].get(device):
                groups[index, count].append(name)
    patches = [
        {
            "target": {"kind": "ClusterTrainingRuntime", "name": f"^({'|'.join(names)})$"},
            "patch": _patch(index, changes(count)),
        }
        for (index, count), names in sorted(groups.items())
    ]
    return {
        "apiVersion": "kustomize.config.k8s.io/v1alpha1",
        "kind": "Component",
        "patches": patches,
    }


def _patch(index: int, changes: Changes) -> str:
    pod = f"/spec/template/spec/replicatedJobs/{index}/template/spec/template/spec"
    operations: list[dict[str, Any]] = [
        {"op": "add", "path": f"{pod}/{path}", "value": value} for path, value in changes.items()
    ]
    return yaml.safe_dump(operations)
