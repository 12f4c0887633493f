"""How the steps mount the job's PVC."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.names import CLAIM_TOP, INITIALIZER_VOLUME, Role
from shunter.api.status import ClaimChoice
from shunter.planning.companions import COMPANIONS
from shunter.planning.draft import StepDraft, set_defaults, set_env, step_with_role
from shunter.planning.merge import merge_into
from shunter.protocol.cache import CACHE_FOLDER

_WORKSPACE_VOLUME = "shunter-workspace"


def initializer_volumes(step: StepDraft) -> list[Manifest]:
    return [
        volume
        for volume in step.pod.get("volumes", [])
        if volume.get("persistentVolumeClaim", {}).get("claimName") == INITIALIZER_VOLUME
    ]


def add_workspace(steps: Sequence[StepDraft]) -> None:
    """Mounts the job's PVC at /workspace in a runtime that has none, if that path is free."""
    users = [step for step in steps if step.role in (Role.TRAINER, *COMPANIONS)]
    paths = {m["mountPath"].rstrip("/") for s in users for m in s.main.get("volumeMounts", [])}
    if names.WORKSPACE in paths or not step_with_role(steps, Role.TRAINER):
        return
    volume = {"name": _WORKSPACE_VOLUME, "persistentVolumeClaim": {"claimName": INITIALIZER_VOLUME}}
    mount = {"name": _WORKSPACE_VOLUME, "mountPath": names.WORKSPACE}
    for step in users:
        merge_into(step.pod, {"volumes": [volume]})
        merge_into(step.main, {"volumeMounts": [mount]})
        set_defaults(step.main, {names.WORKSPACE_VARIABLE: names.WORKSPACE})


def mount_claim(steps: Sequence[StepDraft], choice: ClaimChoice) -> None:
    for step in steps:
        volumes = initializer_volumes(step)
        for volume in volumes:
            volume["persistentVolumeClaim"]["claimName"] = choice.name
        volume_names = {volume["name"] for volume in volumes}
        for mount in step.mounts():
            if mount["name"] in volume_names:
                _place_mount(mount, choice.folder)
        if choice.folder:
            for container in step.containers:
                _share_cache(container, volume_names, choice.folder)


def _place_mount(mount: Manifest, folder: str | None) -> None:
    field = "subPathExpr" if "subPathExpr" in mount else "subPath"
    inner = mount.get(field, "")
    # Early runtimes mount the claim's top at both paths, which mixes the model with the data.
    if not inner and mount["mountPath"].rstrip("/") in (names.DATASET_PATH, names.MODEL_PATH):
        inner = PurePosixPath(mount["mountPath"]).name
    if path := "/".join(part for part in (folder, inner) if part):
        mount[field] = path


def _share_cache(container: Manifest, volumes: Collection[str], folder: str) -> None:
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
            return
