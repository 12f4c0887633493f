"""The metadata of every object that a TrainJob gets."""

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.trainjob import TrainJob


def owner_reference(name: str, uid: str) -> Manifest:
    return {
        "apiVersion": names.API_VERSION,
        "kind": "TrainJob",
        "name": name,
        "uid": uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }


def child(
    job: TrainJob,
    api_version: str,
    kind: str,
    name: str,
    metadata: Manifest | None = None,
    *,
    owned: bool = True,
) -> Manifest:
    """Return the type and metadata of an object that is created for a TrainJob."""
    given = metadata or {}
    own_labels = {names.JOBSET_NAME_LABEL: job.name, names.TRAINJOB_LABEL: job.name}
    result = {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": given.get("labels", {}) | own_labels,
    }
    if given.get("annotations"):
        result["annotations"] = given["annotations"]
    if owned and job.metadata.uid:
        result["ownerReferences"] = [owner_reference(job.name, job.metadata.uid)]
    return {"apiVersion": api_version, "kind": kind, "metadata": result}
