"""Tells `prepare` and `exporter` where the results go, and with whose credentials."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from shunter.api.annotations import EXPORT_TO, Annotations
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import CREDENTIALS_PREFIX, EXPORT_VARIABLE, JOB_VARIABLE, WORKSPACE, Role
from shunter.api.trainjob import TrainJob
from shunter.api.uris import FileUri, HubUri, parse_uri
from shunter.planning.companions import COMPANIONS
from shunter.planning.draft import StepDraft, set_env, step_with_role
from shunter.planning.merge import merge_into
from shunter.protocol.export import (
    EXPORTER_LABEL,
    JOB_UID_VARIABLE,
    REPLACE_VARIABLE,
    TEMPORARY_MOUNT_VARIABLE,
)

_FIELD = f"metadata.annotations.{EXPORT_TO}"
DEFAULT_TOKEN = {
    "name": "SHUNTER_DEFAULT_HF_TOKEN",
    "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}},
}


def configure_export(job: TrainJob, annotations: Annotations, steps: Sequence[StepDraft]) -> None:
    companions = [step for step in steps if step.role in COMPANIONS]
    for step in companions if annotations.credentials else []:
        source = {"secretRef": {"name": annotations.credentials}, "prefix": CREDENTIALS_PREFIX}
        step.main.setdefault("envFrom", []).append(source)
    if not annotations.export_to:
        return
    if not (exporter := step_with_role(steps, Role.EXPORTER)):
        problem = f'runtime "{job.spec.runtime_ref.name}" has no exporter step'
        raise InvalidInput(_FIELD, f"{problem}; remove this, or use a runtime such as finetune")
    address = parse_uri(annotations.export_to, _FIELD)
    if isinstance(address, FileUri) and not address.path.is_absolute():
        problem = "a relative file:// address works only with --local"
        raise InvalidInput(_FIELD, f"{problem}; on a cluster use the path of a mounted volume")
    if isinstance(address, HubUri) and "/" not in address.repository:
        raise InvalidInput(_FIELD, "must name the owner too, as in hf://owner/name")
    variables: list[Manifest] = [
        {"name": EXPORT_VARIABLE, "value": annotations.export_to.replace("$", "$$")},
        {"name": JOB_VARIABLE, "value": f"{job.metadata.namespace}/{job.name}"},
        {"name": JOB_UID_VARIABLE, "value": job.metadata.uid},
        {"name": REPLACE_VARIABLE, "value": "true" if annotations.export_replace else "false"},
        *([DEFAULT_TOKEN] if isinstance(address, HubUri) else []),
    ]
    for step in companions:
        set_env(step.main, variables)
    merge_into(exporter.pod_template, {"metadata": {"labels": {EXPORTER_LABEL: "true"}}})


def mark_temporary_export(
    annotations: Annotations, steps: Sequence[StepDraft], new_claims: Sequence[Manifest]
) -> None:
    """Tells `prepare` to refuse a directory whose volume goes with the pod or the job.

    Planning cannot refuse it, since in a local run the same path may be the machine's own.
    """
    exporter = step_with_role(steps, Role.EXPORTER)
    address = annotations.export_to and parse_uri(annotations.export_to, _FIELD)
    if not exporter or not isinstance(address, FileUri):
        return
    path = PurePosixPath(posixpath.normpath(address.path))
    mounts = [
        m for m in exporter.main.get("volumeMounts", []) if path.is_relative_to(m["mountPath"])
    ]
    if not mounts:
        return
    mount = max(mounts, key=lambda mount: len(mount["mountPath"]))
    volumes = {volume["name"]: volume for volume in exporter.pod["volumes"]}
    claims = {n: v.get("persistentVolumeClaim", {}).get("claimName") for n, v in volumes.items()}
    # The job's own PVC goes with the job once its results are exported.
    own = [claims[m["name"]] for m in exporter.mounts() if m["mountPath"].rstrip("/") == WORKSPACE]
    temporary = {
        metadata["name"]
        for metadata in (claim["metadata"] for claim in new_claims)
        if metadata.get("ownerReferences") or metadata["name"] in own
    }
    volume, claim = volumes[mount["name"]], claims[mount["name"]]
    # A volume with no source is an emptyDir.
    if claim in temporary or volume.keys() <= {"name", "emptyDir", "ephemeral"}:
        value = mount["mountPath"].replace("$", "$$")
        for step in (step for step in steps if step.role in COMPANIONS):
            set_env(step.main, [{"name": TEMPORARY_MOUNT_VARIABLE, "value": value}])
