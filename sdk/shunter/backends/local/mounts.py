"""Each mount becomes a folder, and its path is rewritten wherever the container names it."""

import re
from collections.abc import Mapping
from pathlib import Path

from shunter.api.model import Manifest
from shunter.backends.local.run_folder import RunFolder
from shunter.planning.torch_policy import SHARED_MEMORY


def mount_folders(
    run: RunFolder, pod_name: str, pod: Manifest, container: Manifest
) -> dict[str, Path]:
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    folders = {}
    for mount in container.get("volumeMounts", []):
        path = mount["mountPath"].rstrip("/")
        if path and path != SHARED_MEMORY:
            folders[path] = _folder(run, pod_name, volumes[mount["name"]], mount.get("subPath", ""))
    return folders


def _folder(run: RunFolder, pod_name: str, volume: Manifest, sub_path: str) -> Path:
    match volume:
        case {"hostPath": {"path": path}}:
            return Path(path, sub_path)
        case {"secret": {"secretName": name}}:
            return run.keys("Secret", name) / sub_path
        case {"configMap": {"name": name}}:
            return run.keys("ConfigMap", name) / sub_path
        case {"persistentVolumeClaim": {"claimName": name}}:
            folder = run.claim(name) / sub_path
        case _:
            folder = run.path / "scratch" / pod_name / volume["name"] / sub_path
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def rewrite_paths(text: str, folders: Mapping[str, Path]) -> str:
    """Only whole paths: /workspace/a and file:///workspace, not /workspaces or /home/workspace."""
    if not folders:
        return text
    mounts = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    pattern = rf"(?:(?<![\w./~}}-])|(?<=file://))({mounts})(?![\w.-])"
    return re.sub(pattern, lambda found: str(folders[found[1]]), text)
