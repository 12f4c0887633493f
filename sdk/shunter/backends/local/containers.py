"""Resolves a container's volume mounts and environment variables on this machine."""

import hashlib
import math
import os
import re
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shunter.api.base import Manifest
from shunter.api.core import amount
from shunter.backends.local.run_directory import RunDirectory
from shunter.planning.frameworks.base import SHARED_MEMORY

# Characters that a shell reads the same way with or without quotes.
_PLAIN = re.compile(r"[\w./+@-]*", re.ASCII)
_REFERENCE = re.compile(r"\$\$|\$\(([^)$]*)\)")
_FIELD = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")


def mount_directories(
    run: RunDirectory, pod_name: str, pod: Manifest, container: Manifest
) -> dict[str, Path]:
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    return {
        path: _directory(run, pod_name, volumes[mount["name"]], mount.get("subPath", ""))
        for mount in container.get("volumeMounts", [])
        if (path := mount["mountPath"].rstrip("/")) and path != SHARED_MEMORY
    }


def _directory(run: RunDirectory, pod_name: str, volume: Manifest, sub_path: str) -> Path:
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
    escaped = {path.replace(" ", "\\ "): directory for path, directory in directories.items()}
    paths = {**directories, **escaped}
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


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace `$(NAME)` with its value if it has one, and `$$` with `$`."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def container_variables(
    run: RunDirectory, metadata: Manifest, container: Manifest
) -> dict[str, str]:
    """Resolve the variables. A missing Secret is skipped, so the shell's own values apply."""
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        for kind, field in (("Secret", "secretRef"), ("ConfigMap", "configMapRef")):
            if field in source:
                keys = _keys(run, kind, source[field]["name"])
                variables |= {source.get("prefix", "") + key: text for key, text in keys.items()}
    for entry in container.get("env", []):
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif (value := _look_up(run, metadata, container, entry["valueFrom"])) is not None:
            variables[entry["name"]] = value
    return variables


def _keys(run: RunDirectory, kind: str, name: str) -> dict[str, str]:
    files = (path for path in run.keys(kind, name).glob("*") if path.is_file())
    return {path.name: path.read_text(encoding="utf-8").removesuffix("\n") for path in files}


def _look_up(
    run: RunDirectory, metadata: Manifest, container: Manifest, source: Manifest
) -> str | None:
    match source:
        case {"secretKeyRef": {"name": name, "key": key}}:
            return _keys(run, "Secret", name).get(key)
        case {"configMapKeyRef": {"name": name, "key": key}}:
            return _keys(run, "ConfigMap", name).get(key)
        case {"fieldRef": {"fieldPath": path}}:
            return _pod_field(metadata, path)
        case {"resourceFieldRef": {"resource": resource, **options}}:
            side, _, name = resource.partition(".")
            quantity = container.get("resources", {}).get(side, {}).get(name, 0)
            return str(math.ceil(amount(quantity) / (amount(options.get("divisor", 1)) or 1)))
    return None


def _pod_field(metadata: Manifest, path: str) -> str:
    if found := _FIELD.fullmatch(path):
        return str(metadata.get(found[1], {}).get(found[2], ""))
    if path.startswith("status."):  # the pod's and the host's IP addresses
        return "127.0.0.1"
    return str(metadata.get(path.removeprefix("metadata."), "localhost"))
