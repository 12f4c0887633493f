"""Small TrainJobs and runtimes, as a user would write them."""

import functools
import re
from pathlib import Path

import pytest
import yaml

from shunter.api.base import parse
from shunter.api.errors import InvalidInput
from shunter.api.names import ANCESTOR_LABEL, API_VERSION
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.planning.plan import plan
from shunter.training.catalogue import shipped_runtime

WORKSPACE = {"name": "initializer", "mountPath": "/workspace"}
INITIALIZER_CLAIM = {"name": "initializer", "persistentVolumeClaim": {"claimName": "initializer"}}
_COUNTERS = dict.fromkeys(["active", "ready", "succeeded", "failed", "suspended"], 0)
STARTED = {"status": {"jobsStatus": [{"name": "node", **_COUNTERS}]}}
COMPONENTS = Path(__file__).parent.parent.parent / "manifests/components"

shipped = functools.cache(shipped_runtime)  # planning never edits a runtime


def train_job(name="job", runtime="test", annotations=None, **spec):
    reference = {"name": runtime}
    if runtime == "test":
        reference["kind"] = "TrainingRuntime"
    return {
        "apiVersion": API_VERSION,
        "kind": "TrainJob",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"runtimeRef": reference, **spec},
    }


def step(name, script="true", after=(), claim=False, pod=None, job=None, container=None, **fields):
    """`after` holds names, or (name, status) pairs."""
    role = {"node": "trainer"}.get(name, name)
    main = {"name": name, "image": "localhost/busybox:test", "command": ["sh", "-c", script]}
    spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [main]}
    if claim:
        main["volumeMounts"], spec["volumes"] = [WORKSPACE], [INITIALIZER_CLAIM]
    main.update(container or {})
    pairs = [(entry, "Complete") if isinstance(entry, str) else entry for entry in after]
    return {
        "name": name,
        **({"dependsOn": [{"name": n, "status": s} for n, s in pairs]} if pairs else {}),
        "template": {
            "metadata": {"labels": {ANCESTOR_LABEL: role}},
            "spec": {"backoffLimit": 0, **(job or {}), "template": {"spec": spec | (pod or {})}},
        },
        **fields,
    }


def workers(**options):
    """The step of MPI's workers, which has no role."""
    body = step("node", **options)
    del body["template"]["metadata"]
    return body


def runtime(*steps, name="test", policy=None, pod_group=None, annotations=None, **jobset):
    spec = {
        "mlPolicy": {"torch": {}} if policy is None else policy or None,
        "podGroupPolicy": pod_group,
        "template": {"spec": {"replicatedJobs": list(steps or [step("node")]), **jobset}},
    }
    return {
        "apiVersion": API_VERSION,
        "kind": "TrainingRuntime",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {key: value for key, value in spec.items() if value is not None},
    }


def chain(**options):
    """Two initializers, and a trainer that waits for both."""
    first = ["dataset-initializer", "model-initializer"]
    return [*(step(name, **options) for name in first), step("node", after=first, **options)]


def pod_patch(step_name, manager="example.com/test", **pod):
    job = {"name": step_name, "template": {"spec": {"template": {"spec": pod}}}}
    return {
        "manager": manager,
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}},
    }


def claim(name, *modes, **spec):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {
            "accessModes": list(modes or ["ReadWriteMany"]),
            "resources": {"requests": {"storage": "1Gi"}},
            **spec,
        },
    }


def planned(job, runtime_body=None, claims=None, storage=None):
    job["metadata"] |= {"uid": "uid", "creationTimestamp": "2026-01-01T00:00:00Z"}
    name = job["spec"]["runtimeRef"]["name"]
    chosen = parse(Runtime, runtime_body) if runtime_body else shipped(name)
    return plan(parse(TrainJob, job), chosen or parse(Runtime, runtime()), claims, storage)


def refusal(function, *arguments, **options):
    with pytest.raises(InvalidInput) as raised:
        function(*arguments, **options)
    return raised.value


def with_component(component, name):
    """A shipped runtime with a kustomize component's patches, without starting kustomize."""
    body = shipped(name).manifest()
    for patch in _patches(component):
        for change in patch["changes"] if re.match(patch["name"], name) else ():
            *parents, last = (key.replace("~1", "/") for key in change["path"].split("/")[1:])
            target = body
            for key in parents:
                target = target[int(key) if isinstance(target, list) else key]
            target[last] = change["value"]
    return body


@functools.cache
def _patches(component):
    text = (COMPONENTS / component / "kustomization.yaml").read_text()
    return [
        {"name": patch["target"]["name"], "changes": yaml.load(patch["patch"], yaml.CSafeLoader)}
        for patch in yaml.load(text, yaml.CSafeLoader)["patches"]
    ]


def job_of(plan, step_name):
    return next(step for step in plan.steps if step.name == step_name).jobs[0]


def pod_of(plan, step_name):
    return job_of(plan, step_name)["spec"]["template"]["spec"]


def container_of(plan, step_name):
    return pod_of(plan, step_name)["containers"][0]


def env_of(plan, step_name):
    entries = container_of(plan, step_name).get("env", [])
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in entries}
