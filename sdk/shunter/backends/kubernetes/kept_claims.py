"""The deleted jobs that the annotations of a namespace's PVCs describe."""

import contextlib
import json
from collections.abc import Iterable, Iterator

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import API_VERSION
from shunter.api.status import ClaimChoice, TrainJobStatus
from shunter.api.trainjob import RuntimeRef
from shunter.backends.base import StoredJob, as_deleted
from shunter.lifecycle.observed import RECORD_PREFIX
from shunter.lifecycle.retention import RECORD_VERSION


def recorded_jobs(claims: Iterable[Manifest]) -> Iterator[StoredJob]:
    """The jobs that these PVCs record, whether or not they have been deleted."""
    for metadata in (claim["metadata"] for claim in claims):
        if "deletionTimestamp" in metadata:
            continue
        for key, text in metadata.get("annotations", {}).items():
            # Anyone may edit an annotation, and one odd PVC must hide no other.
            with contextlib.suppress(InvalidInput, ValueError, LookupError, TypeError):
                if key.startswith(RECORD_PREFIX) and (job := _job(json.loads(text), metadata)):
                    yield job


def _job(record: Manifest, claim: Manifest) -> StoredJob | None:
    if record["formatVersion"] > RECORD_VERSION:
        return None
    job = record["job"]
    parse(RuntimeRef, job["spec"]["runtimeRef"])
    identity = {key: str(job["metadata"][key]) for key in ("name", "uid", "creationTimestamp")}
    metadata = job["metadata"] | identity | {"namespace": claim["namespace"]}
    body = {"apiVersion": API_VERSION, "kind": "TrainJob", **job, "metadata": metadata}
    # The PVC may have been restored from a backup since.
    choice = parse(ClaimChoice, record["claim"] | {"name": claim["name"], "uid": claim["uid"]})
    return as_deleted(body, TrainJobStatus(claim=choice), is_whole=record["whole"])
