"""The ConfigMap that copies a job's runtime, so that later edits do not affect the job."""

import json
from functools import lru_cache

import yaml

from shunter.api.base import Manifest, parse
from shunter.api.documents import load_yaml
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.planning.jobs import child

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# YAML costs more than the rest of a reconcile, and all jobs of a runtime have the same text.
_RUNTIMES_IN_USE = 32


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
    text = _as_yaml(json.dumps(runtime.manifest() | {"metadata": metadata}))
    return child(job, "v1", "ConfigMap", snapshot_name(job.name)) | {"data": {"runtime": text}}


@lru_cache(maxsize=_RUNTIMES_IN_USE)
def _as_yaml(runtime_json: str) -> str:
    return yaml.dump(json.loads(runtime_json), Dumper=yaml.CSafeDumper, sort_keys=False)


@lru_cache(maxsize=_RUNTIMES_IN_USE)
def read_snapshot(text: str) -> Runtime:
    return parse(Runtime, next(iter(load_yaml(text.encode())), None), "the runtime snapshot")
