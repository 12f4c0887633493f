"""A `file://` address on a volume of the trainer is read where it lies, and not copied."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from shunter.api.base import Manifest
from shunter.api.names import IN_PLACE_VARIABLE, INITIALIZER_MODULE, WORKSPACE, Role
from shunter.api.uris import FileUri, parse_uri
from shunter.planning.draft import StepDraft, env_value, set_defaults, step_with_role
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.merge import merge_into

_INITIALIZERS = (Role.DATASET, Role.MODEL)
# Every pod sees the same files in these, on whichever node it runs.
_SHARED_VOLUMES = ("persistentVolumeClaim", "nfs")


def read_in_place(steps: Sequence[StepDraft]) -> None:
    """The workspace then holds links, so each step that may follow them must have the volume."""
    trainer = step_with_role(steps, Role.TRAINER)
    readers = [step for step in steps if step.role not in _INITIALIZERS]
    for step in (step for step in steps if step.role in _INITIALIZERS):
        if not trainer or not (path := _path_of(step)) or not (place := _place(trainer, path)):
            continue
        mount, volume = place
        taken = any(own["name"] == volume["name"] for own in step.pod.get("volumes", []))
        if not _mount_of(step, path) and not taken:
            merge_into(step.pod, {"volumes": [volume]})
            merge_into(step.main, {"volumeMounts": [mount]})
        if all(r.role and _same(_place(r, path), place) for r in [step, *readers]):
            set_defaults(step.main, {IN_PLACE_VARIABLE: "true"})


def _path_of(step: StepDraft) -> PurePosixPath | None:
    text = env_value(step.main, STORAGE_URI)
    if not text or INITIALIZER_MODULE not in step.main.get("command", []):
        return None
    if not isinstance(address := parse_uri(text, STORAGE_URI), FileUri):
        return None
    path = PurePosixPath(posixpath.normpath(address.path))
    return None if path.is_relative_to(WORKSPACE) else path


def _mount_of(step: StepDraft, path: PurePosixPath) -> Manifest | None:
    mounts = [m for m in step.main.get("volumeMounts", []) if path.is_relative_to(m["mountPath"])]
    return max(mounts, key=lambda mount: len(mount["mountPath"]), default=None)


def _place(step: StepDraft, path: PurePosixPath) -> tuple[Manifest, Manifest] | None:
    if (mount := _mount_of(step, path)) and "subPathExpr" not in mount:
        for volume in step.pod.get("volumes", []):
            if volume["name"] == mount["name"] and volume.keys() & _SHARED_VOLUMES:
                return mount, volume
    return None


def _same(one: tuple[Manifest, Manifest] | None, other: tuple[Manifest, Manifest]) -> bool:
    return one is not None and _identity(*one) == _identity(*other)


def _identity(mount: Manifest, volume: Manifest) -> list[object]:
    source = next(volume[kind] for kind in _SHARED_VOLUMES if kind in volume)
    return [PurePosixPath(mount["mountPath"]), mount.get("subPath"), source | {"readOnly": None}]
