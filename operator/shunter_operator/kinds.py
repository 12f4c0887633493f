"""The kinds of object that the operator watches, and what it caches of each."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shunter.api.base import Manifest
from shunter.api.names import API_VERSION, OBJECT_NAME, TRAINJOB_LABEL
from shunter.lifecycle import observed


@dataclass(frozen=True, eq=False)
class Kind:
    """A Kubernetes kind, with the projection that is cached and the label selector to watch."""

    api_version: str
    name: str
    project: Callable[[Manifest], Any] = lambda body: None
    labels: str = ""

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    @property
    def resource(self) -> tuple[str, str, str]:
        """Its group, version and plural, as kopf takes them."""
        group, _, version = self.api_version.rpartition("/")
        return group, version, self.plural

    @property
    def namespaced(self) -> bool:
        return not self.name.startswith("Cluster")

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "/api" if self.api_version == "v1" else "/apis"
        scope = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        if name and not is_object_name(name):
            raise ValueError(f"{name!r} would lead out of the namespace's path")
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".removesuffix("/")


def is_object_name(name: str) -> bool:
    """Whether a name is safe in a path. Escaping fails, as the server resolves %2F and `..`."""
    return bool(re.fullmatch(OBJECT_NAME, name))


def _train_job(body: Manifest) -> str:
    """Returns the TrainJob as JSON, which takes a sixth of the memory of a dictionary."""
    metadata = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    # Other annotations can be large, and no rule reads them.
    metadata["annotations"] = {
        key: value
        for key, value in metadata.get("annotations", {}).items()
        if key.startswith(("shunter/", "client.shunter/"))
    }
    return json.dumps({**body, "metadata": metadata}, separators=(",", ":"))


def _generation(body: Manifest) -> int:
    """Returns a runtime's generation. The watch only wakes waiting jobs, which then read it."""
    return int(body["metadata"]["generation"])


TRAINJOB = Kind(API_VERSION, "TrainJob", _train_job)
JOB = Kind("batch/v1", "Job", observed.job_state, labels=TRAINJOB_LABEL)
POD = Kind("v1", "Pod", observed.pod_state, labels=TRAINJOB_LABEL)
SERVICE = Kind("v1", "Service", observed.child_state, labels=TRAINJOB_LABEL)
SNAPSHOT = Kind("v1", "ConfigMap", observed.snapshot_state, labels=TRAINJOB_LABEL)
PVC = Kind("v1", "PersistentVolumeClaim", observed.pvc_state, labels=TRAINJOB_LABEL)
EVENT = Kind("v1", "Event")
RUNTIMES = [
    Kind(API_VERSION, n, _generation) for n in ("TrainingRuntime", "ClusterTrainingRuntime")
]

CHILDREN = [JOB, POD, SERVICE, SNAPSHOT, PVC]
WATCHED = [*RUNTIMES, *CHILDREN, TRAINJOB]
BY_NAME = {kind.name: kind for kind in [*WATCHED, EVENT]}
