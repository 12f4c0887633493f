"""Mounts a job's volumes in its steps, and schedules the steps where they can reach them."""

import hashlib
import posixpath
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.limits import check_plan_size
from shunter.api.names import INITIALIZER_VOLUME, PVC_ROOT, WORKSPACE, Role
from shunter.api.status import PvcChoice
from shunter.api.uris import FileUri, is_job_uri, parse_uri
from shunter.planning import legacy
from shunter.planning.checks import check_storage_annotations
from shunter.planning.draft import (
    JobDraft,
    StepDraft,
    add_tolerations,
    completed_before,
    env_value,
    keep_together,
    literal,
    merge_into,
    mount_paths,
    set_defaults,
    set_values,
)
from shunter.planning.kueue import TOPOLOGY_GATE
from shunter.planning.pvcs import ClusterStorage, initializer_volumes
from shunter.planning.steps import AUXILIARY_ROLES, STORAGE_URI
from shunter.protocol.cache import CACHE_DIR
from shunter.protocol.logs import ERROR_PREFIX

_INITIALIZERS = (Role.DATASET, Role.MODEL)
# Every pod sees the same files in these, on whichever node it runs.
_SHARED_VOLUMES = ("persistentVolumeClaim", "nfs")
_PVC_KEY_LABEL = "shunter/claim-key"
_ZONE_LABELS = ("topology.kubernetes.io/zone", "topology.kubernetes.io/region")
_OS_LABEL = "kubernetes.io/os"
_MKDIR = "shunter-mkdir"
_MOUNTS = "/shunter/volumes"
# Its arguments are triples: a PVC, the mount path of its root, and a path in it. A new directory
# gets the root's permissions, because steps may run as different users of one group.
_SCRIPT = f"""\
while [ $# -gt 0 ]; do
  case $(ls -ld "$2") in d???????w*) umask 000 ;; d????w*) umask 002 ;; *) umask 022 ;; esac
  if [ "$3" = . ]; then [ -w "$2" ]; else [ -e "$2/$3" ] || mkdir -p "$2/$3"; fi || {{
    echo "{ERROR_PREFIX}user $(id -u) may not write to the PVC $1, and fsGroup has not \
changed that; as root, run chown $(id -u) on its top directory, \
or name another PVC in shunter/claim"
    exit 1
  }}
  shift 3
done
"""


def add_workspace(draft: JobDraft) -> None:
    """Mount the job's PVC at /workspace in a runtime that has none, if that path is free."""
    users = [*draft.steps_with(Role.TRAINER, *AUXILIARY_ROLES), *draft.workers]
    is_taken = any(WORKSPACE in mount_paths(step.main) for step in users)
    if is_taken or not draft.step(Role.TRAINER):
        return
    volume = {
        "name": names.WORKSPACE_VOLUME,
        "persistentVolumeClaim": {"claimName": INITIALIZER_VOLUME},
    }
    mount = {"name": names.WORKSPACE_VOLUME, "mountPath": WORKSPACE}
    for step in users:
        step.mount(volume, mount)
        set_defaults(step.main, {names.WORKSPACE_VARIABLE: WORKSPACE})


def mount_pvcs(
    draft: JobDraft, choice: PvcChoice | None, new_pvcs: Sequence[Manifest], storage: ClusterStorage
) -> None:
    """Mount the chosen PVC, schedule the steps near it, and create the PVCs' directories."""
    new = {pvc["metadata"]["name"]: pvc for pvc in new_pvcs}
    # Before the start, a PVC with the new one's name is an earlier job's, and is being deleted.
    is_there = choice and (draft.job.has_started or not choice.created)
    chosen = storage.claims.get(choice.name) if choice and is_there else None
    check_storage_annotations(draft.job, choice, chosen)
    if choice:
        users = [step for step in draft.steps if initializer_volumes(step)]
        _mount_initializer(users, choice)
        if choice.single_node:
            mounted = {name for step in users for name in step.pvcs}
            known = {n: chosen if n == choice.name else storage.claims.get(n) for n in mounted}
            unbound = {n for n in mounted if storage.is_bound_by_first_pod(known[n], new.get(n))}
            _place_steps(draft, users, choice.name, unbound)
    _make_directories(draft.steps, {*new, *([choice.name] if choice else [])}, new)


def _mount_initializer(steps: Sequence[StepDraft], choice: PvcChoice) -> None:
    """Point the `initializer` volumes at the chosen PVC, and at the job's directory on it."""
    for step in steps:
        volumes = initializer_volumes(step)
        for volume in volumes:
            volume["persistentVolumeClaim"]["claimName"] = choice.name
        volume_names = {volume["name"] for volume in volumes}
        for mount in step.mounts():
            if mount["name"] in volume_names:
                field = "subPathExpr" if "subPathExpr" in mount else "subPath"
                inner = mount.get(field) or legacy.default_sub_path(mount["mountPath"])
                if path := "/".join(filter(None, [choice.folder, inner])):
                    mount[field] = path
        if choice.folder:
            for container in step.containers:
                _share_cache(container, volume_names, choice.folder)


def _share_cache(container: Manifest, volumes: Collection[str], directory: str) -> None:
    """Mount a shared PVC's root for the cache. Users' code must not see other jobs' files."""
    if not {names.INITIALIZER_MODULE, names.PREPARE_MODULE} & set(container.get("command", [])):
        return
    for mount in list(container.get("volumeMounts", [])):
        place = (mount["mountPath"].rstrip("/"), mount.get("subPath"))
        if mount["name"] in volumes and place == (WORKSPACE, directory):
            container["volumeMounts"].append({"name": mount["name"], "mountPath": PVC_ROOT})
            variables = {
                names.CACHE_VARIABLE: f"{PVC_ROOT}/{CACHE_DIR}",
                names.LINKABLE_WORKSPACE_VARIABLE: f"{PVC_ROOT}/{directory}",
            }
            set_values(container, variables)
            return


def read_in_place(draft: JobDraft) -> None:
    """Let an initializer link to a `file://` URI on the trainer's volume, and not copy it.

    The workspace then holds symlinks, so every later step must mount the same volume.
    """
    trainer = draft.step(Role.TRAINER)
    readers = [step for step in draft.steps if step.role not in _INITIALIZERS]
    for step in draft.steps_with(*_INITIALIZERS):
        path = _file_uri_path(step)
        if not trainer or not path or not (place := _shared_mount(trainer, path)):
            continue
        mount, volume = place
        if not step.mount_containing(path) and volume["name"] not in step.volumes:
            step.mount(volume, mount)
        if all(
            (r.role or r.serves_trainer) and _source(r, path) == _source(trainer, path)
            for r in [step, *readers]
        ):
            set_defaults(step.main, {names.IN_PLACE_VARIABLE: "true"})


def _file_uri_path(step: StepDraft) -> PurePosixPath | None:
    text = env_value(step.main, STORAGE_URI)
    if not text or names.INITIALIZER_MODULE not in step.main.get("command", []):
        return None
    if is_job_uri(text) or not isinstance(uri := parse_uri(text, STORAGE_URI), FileUri):
        return None
    path = PurePosixPath(posixpath.normpath(uri.path))
    return None if path.is_relative_to(WORKSPACE) else path


def _shared_mount(step: StepDraft, path: PurePosixPath) -> tuple[Manifest, Manifest] | None:
    """Return the mount and the volume that contain `path`, if all nodes can share the volume."""
    if not (mount := step.mount_containing(path)) or "subPathExpr" in mount:
        return None
    volume = step.volumes.get(mount["name"], {})
    return (mount, volume) if volume.keys() & _SHARED_VOLUMES else None


def _source(step: StepDraft, path: PurePosixPath) -> list[object] | None:
    """Return a value that is equal for steps that see the same files at `path`."""
    if not (place := _shared_mount(step, path)):
        return None
    mount, volume = place
    source = next(volume[kind] for kind in _SHARED_VOLUMES if kind in volume)
    return [PurePosixPath(mount["mountPath"]), mount.get("subPath"), source | {"readOnly": None}]


def _place_steps(
    draft: JobDraft, users: Sequence[StepDraft], pvc: str, unbound: Collection[str]
) -> None:
    """Schedule the steps that mount a single-node PVC, `users`, on one node.

    An `unbound` PVC is provisioned where its first pod runs, so that pod must run where the trainer
    can. Later pods follow the bound volume, and only need the trainer's tolerations.
    """
    if trainer := draft.step(Role.TRAINER):
        others = [step for step in users if step is not trainer]
        placement = [trainer.pod.get(key) for key in ("nodeSelector", "affinity", "tolerations")]
        check_plan_size([(placement, len(others))])
        earlier = completed_before(draft.steps)
        to_bind = {s.name: s.pvcs.intersection(unbound) for s in draft.steps if s.replicas}
        for step in others:
            add_tolerations(step, trainer.pod.get("tolerations", []))
            bound = (to_bind.get(name, ()) for name in earlier[step.name])
            binds = to_bind.get(step.name, set()).difference(*bound)
            if binds or any("hostPath" in volume for volume in step.pod.get("volumes", [])):
                _copy_placement(step, trainer)
    # Hashed, because a PVC's name may be longer than a label.
    label = {_PVC_KEY_LABEL: hashlib.sha256(pvc.encode()).hexdigest()[:16]}
    for step in users:
        merge_into(step.pod_template, {"metadata": {"labels": label}})
        keep_together(step, label, "kubernetes.io/hostname")


def _copy_placement(step: StepDraft, trainer: StepDraft) -> None:
    """Give a step the trainer's node selector and node affinity, as far as its own allow."""
    if {"name": TOPOLOGY_GATE} in step.pod.get("schedulingGates", []):
        return
    selector = trainer.pod.get("nodeSelector", {})
    affinity = trainer.pod.get("affinity", {}).get("nodeAffinity")
    if _has_own_nodes(step, selector):
        # Only the zone is required: other labels may conflict, as two Kueue flavors do.
        zone = {key: selector[key] for key in _ZONE_LABELS if key in selector}
        selector, affinity = zone, _preference_for(selector)
    if selector:
        step.pod["nodeSelector"] = selector | step.pod.get("nodeSelector", {})
    if affinity and "nodeAffinity" not in step.pod.get("affinity", {}):
        merge_into(step.pod, {"affinity": {"nodeAffinity": affinity}})


def _has_own_nodes(step: StepDraft, trainer_selector: dict[str, str]) -> bool:
    own = step.pod.get("nodeSelector", {}).items()
    differs = any(key != _OS_LABEL and trainer_selector.get(key) != value for key, value in own)
    affinity = step.pod.get("affinity", {}).get("nodeAffinity", {})
    return differs or "requiredDuringSchedulingIgnoredDuringExecution" in affinity


def _preference_for(selector: dict[str, str]) -> Manifest | None:
    if not selector:
        return None
    terms = [{"key": key, "operator": "In", "values": [value]} for key, value in selector.items()]
    preference = {"weight": 100, "preference": {"matchExpressions": terms}}
    return {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}


class _Directory(NamedTuple):
    pvc: str
    path: str
    """Escaped as a container argument, in which Kubernetes expands $(VARIABLE)."""


def _make_directories(
    steps: Sequence[StepDraft], pvcs: Collection[str], new: Collection[str]
) -> None:
    """Add init containers that create the PVCs' subPath directories as the pod's own user.

    The kubelet would create them as root. Where fsGroup does not apply, as on FSx and most other
    ReadWriteMany volumes, the pod could not write to them. The `new` PVCs start out empty.
    """
    earlier = completed_before(steps)
    sources = {step.name: _writable_pvcs(step, pvcs) for step in steps}
    used = {
        step.name: {directory for directory, _, _ in _mounted(step.containers, sources[step.name])}
        for step in steps
        if step.replicas and step.pods_per_job
    }
    for step in steps:
        made: set[_Directory] = set().union(*(used.get(name, ()) for name in earlier[step.name]))
        untouched = set(new) - {directory.pvc for directory in made}
        initial = step.pod.get("initContainers", [])
        result = []
        # Run each as late as possible: an earlier init container may create a subPath as a file.
        for index, stage in enumerate([*([each] for each in initial), step.pod["containers"]]):
            wanted: dict[_Directory, str] = {}
            served = None
            for directory, mount, container in _mounted(stage, sources[step.name]):
                if _needs_mkdir(step, container, mount, directory, made, untouched):
                    wanted[directory], served = mount["name"], served or container
            made.update(wanted)
            if served:
                name = _MKDIR if index == len(initial) else f"{_MKDIR}-{index}"
                result.append(_mkdir_container(name, served, wanted))
            result += initial[index : index + 1]
        if result:
            step.pod["initContainers"] = result


def _writable_pvcs(step: StepDraft, pvcs: Collection[str]) -> dict[str, str]:
    """Map the step's volume names to the PVCs that it may write to."""
    sources = {name: v.get("persistentVolumeClaim", {}) for name, v in step.volumes.items()}
    return {
        volume: source["claimName"]
        for volume, source in sources.items()
        if source.get("claimName") in pvcs and not source.get("readOnly")
    }


def _mounted(
    containers: Sequence[Manifest], pvcs: dict[str, str]
) -> Iterator[tuple[_Directory, Manifest, Manifest]]:
    for container in containers:
        for mount in container.get("volumeMounts", []):
            if pvc := pvcs.get(mount["name"]):
                path = mount.get("subPathExpr") or literal(mount.get("subPath", ""))
                yield _Directory(pvc, path or "."), mount, container


def _needs_mkdir(
    step: StepDraft,
    container: Manifest,
    mount: Manifest,
    directory: _Directory,
    made: Collection[_Directory],
    untouched: Collection[str],
) -> bool:
    context = step.pod.get("securityContext", {}) | container.get("securityContext", {})
    if context.get("runAsUser") == 0:
        return False
    if directory.path != ".":
        return directory not in made or "subPathExpr" in mount
    # Test that the root is writable only for users' code, which may first write hours later.
    is_ours = any(w.startswith(names.STEPS_MODULE_PREFIX) for w in container.get("command", []))
    is_not_root = bool(context.get("runAsNonRoot") or context.get("runAsUser"))
    is_first = directory.pvc in untouched and directory not in made
    return is_first and is_not_root and not is_ours and not mount.get("readOnly")


def _mkdir_container(name: str, served: Manifest, wanted: dict[_Directory, str]) -> Manifest:
    """Build an init container with the image and security context of `served`, and no devices."""
    copied = ["image", "imagePullPolicy", "securityContext"]
    if any("$" in directory.path for directory in wanted):
        copied += ["env", "envFrom"]
    resources = {
        side: {key: amounts[key] for key in ("cpu", "memory") if key in amounts}
        for side in ("requests", "limits")
        if (amounts := served.get("resources", {}).get(side))
    }
    roots = {volume: f"{_MOUNTS}/{volume}" for volume in wanted.values()}
    return {
        "name": name,
        **{field: served[field] for field in copied if field in served},
        "command": ["sh", "-c", literal(_SCRIPT), name],
        "args": [
            word for (pvc, path), volume in wanted.items() for word in (pvc, roots[volume], path)
        ],
        "resources": resources,
        "volumeMounts": [{"name": volume, "mountPath": root} for volume, root in roots.items()],
    }
