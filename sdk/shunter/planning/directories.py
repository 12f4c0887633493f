"""Init containers that make a PVC's subPath directories as the pod's own user.

The kubelet would make a missing one as root, with the mode of the volume's top. Where fsGroup does
not apply, as on FSx and most other ReadWriteMany volumes, the pod could not write to it.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shunter.api.base import Manifest
from shunter.api.names import STEPS_MODULE_PREFIX
from shunter.planning.draft import StepDraft, completed_before
from shunter.protocol.logs import ERROR_PREFIX

CONTAINER = "shunter-mkdir"
_MOUNTS = "/shunter/volumes"
# Its arguments are triples: a PVC, where its top is mounted, and a path in it. A new directory is
# as open to others as the top is, because steps may run as different users of one group.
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


class _Directory(NamedTuple):
    claim: str
    path: str
    """As a container's argument, in which Kubernetes expands $(VARIABLE)."""


def make_directories(
    steps: Sequence[StepDraft], claims: Collection[str], new: Collection[str]
) -> None:
    """For the mounts of `claims`, of which the `new` ones start out empty."""
    earlier = completed_before(steps)
    sources = {step.name: _writable_claims(step, claims) for step in steps}
    used = {
        step.name: {directory for directory, _, _ in _mounted(step.containers, sources[step.name])}
        for step in steps
        if step.replicas and step.pods_per_job
    }
    for step in steps:
        made: set[_Directory] = set().union(*(used.get(name, ()) for name in earlier[step.name]))
        untouched = set(new) - {directory.claim for directory in made}
        initial = step.pod.get("initContainers", [])
        result = []
        # Each goes as late as it can: an earlier init container may create a subPath as a file.
        for index, stage in enumerate([*([each] for each in initial), step.pod["containers"]]):
            wanted: dict[_Directory, str] = {}
            served = None
            for directory, mount, container in _mounted(stage, sources[step.name]):
                if _is_due(step, container, mount, directory, made, untouched):
                    wanted[directory], served = mount["name"], served or container
            made.update(wanted)
            if served:
                name = CONTAINER if index == len(initial) else f"{CONTAINER}-{index}"
                result.append(_container(name, served, wanted))
            result += initial[index : index + 1]
        if result:
            step.pod["initContainers"] = result


def _writable_claims(step: StepDraft, claims: Collection[str]) -> dict[str, str]:
    """The PVCs that the step may write to, by the names of their volumes."""
    sources = {v["name"]: v.get("persistentVolumeClaim", {}) for v in step.pod.get("volumes", [])}
    return {
        volume: source["claimName"]
        for volume, source in sources.items()
        if source.get("claimName") in claims and not source.get("readOnly")
    }


def _mounted(
    containers: Sequence[Manifest], claims: dict[str, str]
) -> Iterator[tuple[_Directory, Manifest, Manifest]]:
    for container in containers:
        for mount in container.get("volumeMounts", []):
            if claim := claims.get(mount["name"]):
                path = mount.get("subPathExpr") or mount.get("subPath", "").replace("$", "$$")
                yield _Directory(claim, path or "."), mount, container


def _is_due(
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
    # Other code may first write after hours of training. Shunter's own steps do so at once.
    is_ours = any(word.startswith(STEPS_MODULE_PREFIX) for word in container.get("command", []))
    is_not_root = bool(context.get("runAsNonRoot") or context.get("runAsUser"))
    is_first = directory.claim in untouched and directory not in made
    return is_first and is_not_root and not is_ours and not mount.get("readOnly")


def _container(name: str, served: Manifest, wanted: dict[_Directory, str]) -> Manifest:
    """It has the image and the rights of the container that it serves, and adds no quota."""
    copied = ["image", "imagePullPolicy", "securityContext"]
    if any("$" in directory.path for directory in wanted):
        copied += ["env", "envFrom"]
    resources = {
        side: {key: amounts[key] for key in ("cpu", "memory") if key in amounts}
        for side in ("requests", "limits")
        if (amounts := served.get("resources", {}).get(side))
    }
    tops = {volume: f"{_MOUNTS}/{volume}" for volume in wanted.values()}
    return {
        "name": name,
        **{field: served[field] for field in copied if field in served},
        "command": ["sh", "-c", _SCRIPT.replace("$", "$$"), name],
        "args": [
            word for (claim, path), volume in wanted.items() for word in (claim, tops[volume], path)
        ],
        "resources": resources,
        "volumeMounts": [{"name": volume, "mountPath": top} for volume, top in tops.items()],
    }
