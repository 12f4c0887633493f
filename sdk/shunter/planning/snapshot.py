"""A job's own copy of its runtime, so that editing the runtime does not disturb the job."""

import yaml

from shunter.api.documents import load_yaml
from shunter.api.model import Manifest, parse
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.planning.children import child

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def snapshot_name(job_name: str) -> str:
    return f"{job_name}-runtime-snapshot"


def snapshot(job: TrainJob, runtime: Runtime) -> Manifest:
    annotations = dict(runtime.metadata.annotations or {})
    annotations.pop(_LAST_APPLIED, None)
    metadata = {
        "name": runtime.name,
        "labels": runtime.metadata.labels or {},
        "annotations": annotations,
    }
    text = yaml.dump(
        runtime.manifest() | {"metadata": metadata}, Dumper=yaml.CSafeDumper, sort_keys=False
    )
    return child(job, "v1", "ConfigMap", snapshot_name(job.name)) | {"data": {"runtime": text}}


def read_snapshot(text: str) -> Runtime:
    return parse(Runtime, next(iter(load_yaml(text.encode())), None), "the runtime snapshot")
