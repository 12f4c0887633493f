"""Maps a container's volume mounts to local directories, and rewrites the paths that it uses."""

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

# Characters that a shell reads the same way with or without quotes.
_PLAIN = re.compile(r"[\w./+@-]*", re.ASCII)


def mount_directories(
    run: RunFolder, pod_name: str, pod: Manifest, container: Manifest
) -> dict[str, Path]:
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    directories = {}
    for mount in container.get("volumeMounts", []):
        path = mount["mountPath"].rstrip("/")
        if path and path != SHARED_MEMORY:
            directories[path] = _directory(
                run, pod_name, volumes[mount["name"]], mount.get("subPath", "")
            )
    return directories


def _directory(run: RunFolder, pod_name: str, volume: Manifest, sub_path: str) -> Path:
    match volume:
        case {"hostPath": {"path": path}}:
            return Path(path, sub_path)
        case {"secret": {"secretName": name}}:
            return run.keys("Secret", name) / sub_path
        case {"configMap": {"name": name}}:
            return run.keys("ConfigMap", name) / sub_path
        case {"persistentVolumeClaim": {"claimName": name}}:
            directory = run.volume(name) / sub_path
        case _:
            directory = run.path / "scratch" / pod_name / volume["name"] / sub_path
    if not directory.exists():
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def rewrite_paths(text: str, directories: Mapping[str, Path | str]) -> str:
    """Replace mount paths: /workspace/a and file:///workspace, but not /home/workspace."""
    if not directories:
        return text
    paths = dict(directories) | {
        path.replace(" ", "\\ "): directories[path] for path in directories
    }
    mounts = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    pattern = rf"(?:(?<![\w./~}}-])|(?<=file://)|(?<=:-))({mounts})(?![\w.-])"
    return re.sub(pattern, lambda found: str(paths[found[1]]), text)


def plain_path(directory: Path) -> str:
    """Return a path to `directory` that needs no quoting in a shell.

    A path with a space or a quote is replaced by one through a symbolic link. The link's name is
    stable, so a path that a script has stored still works when the run resumes.
    """
    odd = next((p for p in [directory, *directory.parents] if not _PLAIN.fullmatch(p.name)), None)
    if odd is None:
        return str(directory)
    link = _link_directory() / hashlib.sha256(os.fsencode(odd.absolute())).hexdigest()[:16]
    with suppress(FileExistsError):
        link.symlink_to(odd.absolute())
    os.utime(link, follow_symlinks=False)  # the system deletes old temporary files
    # The path may end in "/.", which makes `find` and `cp -r` follow the link.
    return f"{link}/{directory.relative_to(odd)}"


def _link_directory() -> Path:
    top = tempfile.gettempdir()
    directory = Path(top if _PLAIN.fullmatch(top) else "/tmp", f"shunter-links-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"{directory} is writable by another user; remove it, or set TMPDIR")
    return directory
