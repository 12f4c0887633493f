"""Each mount becomes a folder, and its path is rewritten wherever the container names it."""

import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shunter.api.base import Manifest
from shunter.backends.local.run_folder import RunFolder
from shunter.planning.torch_policy import SHARED_MEMORY

# What means the same to a shell in quotes and out of them.
_PLAIN = re.compile(r"[\w./+@-]*", re.ASCII)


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


def rewrite_paths(text: str, folders: Mapping[str, Path | str]) -> str:
    """Only whole paths: /workspace/a and file:///workspace, not /workspaces or /home/workspace."""
    if not folders:
        return text
    paths = dict(folders) | {path.replace(" ", "\\ "): folders[path] for path in folders}
    mounts = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    pattern = rf"(?:(?<![\w./~}}-])|(?<=file://)|(?<=:-))({mounts})(?![\w.-])"
    return re.sub(pattern, lambda found: str(paths[found[1]]), text)


def plain_path(folder: Path) -> str:
    """A path to `folder` that a script may quote in any way, or not at all.

    If its own has a space, a quote or the like, this one leads through a symbolic link. It is the
    same at each call, so a path that a script has stored still holds when its run resumes.
    """
    odd = next((p for p in [folder, *folder.parents] if not _PLAIN.fullmatch(p.name)), None)
    if odd is None:
        return str(folder)
    link = _link_directory() / hashlib.sha256(os.fsencode(odd.absolute())).hexdigest()[:16]
    with suppress(FileExistsError):
        link.symlink_to(odd.absolute())
    os.utime(link, follow_symlinks=False)  # old temporary files get cleaned away
    # With the dot, `find` and `cp -r` see a directory and not a link.
    return f"{link}/{folder.relative_to(odd)}"


def _link_directory() -> Path:
    top = tempfile.gettempdir()
    directory = Path(top if _PLAIN.fullmatch(top) else "/tmp", f"shunter-links-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"{directory} is not yours alone; remove it, or set TMPDIR")
    return directory
