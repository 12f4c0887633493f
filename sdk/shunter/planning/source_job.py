"""`storageUri: job://NAME`: the model that an earlier job left on its PVC."""

from pathlib import PurePosixPath

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import Role
from shunter.api.runtime import Dependency
from shunter.api.status import PvcChoice
from shunter.api.uris import JobUri, is_job_uri, parse_model_uri
from shunter.planning.draft import JobDraft, copy_json, env_value, literal, pvc_of, set_values
from shunter.planning.steps import STORAGE_URI

MODEL_URI_FIELD = "spec.initializer.model.storageUri"
_VOLUME, _MOUNT = "shunter-source", "/shunter/source"


def configure_source_job(draft: JobDraft) -> str | None:
    """Return the name of the job whose model this job trains, and make every step wait for it."""
    model = draft.step(Role.MODEL)
    text = (model and env_value(model.main, STORAGE_URI)) or ""
    # Another initializer may know other schemes.
    uri = parse_model_uri(text, MODEL_URI_FIELD) if is_job_uri(text) else None
    if not model or not isinstance(uri, JobUri):
        return None
    if (name := uri.name) == draft.job.name:
        raise InvalidInput(MODEL_URI_FIELD, "names this job itself; give this job another name")
    if names.INITIALIZER_MODULE not in model.main.get("command", []) or model.depends_on:
        problem = "job:// needs Shunter's model initializer as a first step"
        raise InvalidInput(MODEL_URI_FIELD, f"{problem}; use a runtime such as finetune")
    # As the first pod, it also gets this job's PVC provisioned where the other job's is reachable.
    for step in draft.steps:
        if step is not model and not step.depends_on:
            step.depends_on = [Dependency(name=model.name, status="Complete")]
    return name


def with_source_pvc(job: Manifest, pvc: PvcChoice) -> Manifest:
    """Return the model initializer's Job with the other job's results mounted read-only."""
    result = with_source_directory(job, f"{_MOUNT}/output")
    pod = result["spec"]["template"]["spec"]
    # The kubelet cannot mount one PVC as two volumes of a pod.
    volume = next((v["name"] for v in pod.get("volumes", []) if pvc_of(v) == pvc.name), _VOLUME)
    if volume == _VOLUME:
        source = {"claimName": pvc.name, "readOnly": True}
        pod.setdefault("volumes", []).append({"name": volume, "persistentVolumeClaim": source})
    mount = {"name": volume, "mountPath": _MOUNT, "readOnly": True}
    mount |= {"subPath": pvc.folder} if pvc.folder else {}
    _initializer(result).setdefault("volumeMounts", []).append(mount)
    return result


def with_source_directory(job: Manifest, results: str) -> Manifest:
    """Return the model initializer's Job with the path of the other job's results."""
    result: Manifest = copy_json(job)
    uri = literal(f"file://{PurePosixPath(results)}")
    set_values(_initializer(result), {names.SOURCE_VARIABLE: uri})
    return result


def _initializer(job: Manifest) -> Manifest:
    containers: list[Manifest] = job["spec"]["template"]["spec"]["containers"]
    return next(c for c in containers if names.INITIALIZER_MODULE in c.get("command", []))
