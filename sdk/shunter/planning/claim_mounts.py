"""How the steps mount the job's PVC, and where they must run to reach it."""

import hashlib
from collections.abc import Sequence
from pathlib import PurePosixPath

from shunter.api import names
from shunter.api.cache import CACHE_FOLDER
from shunter.api.model import Manifest
from shunter.api.names import CLAIM_TOP, INITIALIZER_VOLUME, Role
from shunter.api.status import ClaimChoice
from shunter.planning.draft import StepDraft, keep_together, set_env, step_with_role
from shunter.planning.merge import merge_into

_CLAIM_KEY_LABEL = "shunter/claim-key"


def initializer_volumes(step: StepDraft) -> list[Manifest]:
    return [
        volume
        for volume in step.pod.get("volumes", [])
        if volume.get("persistentVolumeClaim", {}).get("claimName") == INITIALIZER_VOLUME
    ]


def mount_claim(steps: Sequence[StepDraft], choice: ClaimChoice) -> None:
    trainer = step_with_role(steps, Role.TRAINER)
    for step in steps:
        volumes = initializer_volumes(step)
        for volume in volumes:
            volume["persistentVolumeClaim"]["claimName"] = choice.name
        volume_names = [volume["name"] for volume in volumes]
        for mount in step.mounts():
            if mount["name"] in volume_names:
                _place_mount(mount, choice.folder)
        if choice.folder:
            for container in step.containers:
                _share_cache(container, volume_names, choice.folder)
        if volumes and choice.single_node:
            if trainer and step is not trainer:
                _follow_placement(step, trainer)
            _stay_together(step, choice.name)


def _place_mount(mount: Manifest, folder: str | None) -> None:
    field = "subPathExpr" if "subPathExpr" in mount else "subPath"
    inner = mount.get(field, "")
    # Early runtimes mount the claim's top at both paths, which mixes the model with the data.
    if not inner and mount["mountPath"].rstrip("/") in (names.DATASET_PATH, names.MODEL_PATH):
        inner = PurePosixPath(mount["mountPath"]).name
    if path := "/".join(part for part in (folder, inner) if part):
        mount[field] = path


def _share_cache(container: Manifest, volumes: Sequence[str], folder: str) -> None:
    """Only Shunter's own programs get the top of the claim, where other jobs' folders are."""
    if not {names.INITIALIZER_MODULE, names.PREPARE_MODULE} & set(container.get("command", [])):
        return
    for mount in list(container.get("volumeMounts", [])):
        place = (mount["mountPath"].rstrip("/"), mount.get("subPath"))
        if mount["name"] in volumes and place == (names.WORKSPACE, folder):
            container["volumeMounts"].append({"name": mount["name"], "mountPath": CLAIM_TOP})
            variables = {
                names.CACHE_VARIABLE: f"{CLAIM_TOP}/{CACHE_FOLDER}",
                names.LINKABLE_WORKSPACE_VARIABLE: f"{CLAIM_TOP}/{folder}",
            }
            set_env(container, ({"name": n, "value": value} for n, value in variables.items()))


def _follow_placement(step: StepDraft, trainer: StepDraft) -> None:
    """The claim binds where its first pod lands, so that must be where the trainer can run."""
    if selector := trainer.pod.get("nodeSelector"):
        step.pod["nodeSelector"] = selector | step.pod.get("nodeSelector", {})
    affinity = trainer.pod.get("affinity", {}).get("nodeAffinity")
    if affinity and "nodeAffinity" not in step.pod.get("affinity", {}):
        merge_into(step.pod, {"affinity": {"nodeAffinity": affinity}})
    for toleration in trainer.pod.get("tolerations", []):
        if toleration not in step.pod.setdefault("tolerations", []):
            step.pod["tolerations"].append(toleration)


def _stay_together(step: StepDraft, claim: str) -> None:
    # Hashed, because a claim's name may be longer than a label.
    label = {_CLAIM_KEY_LABEL: hashlib.sha256(claim.encode()).hexdigest()[:16]}
    merge_into(step.pod_template, {"metadata": {"labels": label}})
    keep_together(step, label, "kubernetes.io/hostname")
