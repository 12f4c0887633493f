"""Lets the test cluster run Shunter's images without building them: WORK_DIR STAND_INS

Each image is BusyBox, and the nodes mount this checkout and its Python into every container, so
the shipped manifests run unchanged, even under the `restricted` Pod Security level.
"""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from shunter.api.names import HOME
from shunter.api.version import VERSION

ROOT = Path(__file__).parent.parent.parent
_IMAGES = (
    "operator",
    "initializer",
    "trainer",
    "trainer-cpu",
    "torchtune",
    "torchtune-cpu",
    "jax",
    "xgboost",
)
_TOOLS = (ROOT / ".tools").resolve()
_PAUSE = ["sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]


def write_images(path: Path, stand_ins: bool, registry: str = "localhost", *variables: str) -> None:
    def tags(*images: str) -> list[str]:
        return [f"{registry}/shunter-{name}:{VERSION}" for name in images if stand_ins]

    # Only SSH needs the user to be in /etc/passwd.
    plain, with_user = _busybox_layer(""), _busybox_layer(f"shunter:x:1000:1000::{HOME}:/bin/sh\n")
    kinds = [
        (["localhost/busybox:test"], plain, "0", False),
        (tags(*_IMAGES), plain, "1000:1000", False),
        (tags("deepspeed"), with_user, "1000:1000", True),
    ]
    index = []
    with tarfile.open(path, "w") as archive:
        for number, (names, layer, user, has_mpi) in enumerate(kind for kind in kinds if kind[0]):
            config, content = f"config-{number}.json", f"layer-{number}.tar"
            _add_file(
                archive, config, json.dumps(_config(layer, user, has_mpi, variables)).encode()
            )
            _add_file(archive, content, layer)
            index.append({"Config": config, "RepoTags": names, "Layers": [content]})
        _add_file(archive, "manifest.json", json.dumps(index).encode())


def _config(layer: bytes, user: str, has_mpi: bool, more: tuple[str, ...]) -> dict[str, object]:
    tools = f":{_TOOLS}/bin" * has_mpi
    variables = [f"PATH={sys.prefix}/bin{tools}:/bin:/usr/bin", "PYTHONUNBUFFERED=1", *more]
    variables += [f"MPI4PY_LIBMPI={_TOOLS}/lib/libmpi.so.40"] * has_mpi
    if user != "0":
        variables += [f"HOME={HOME}", "USER=shunter"]
    return {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        "config": {
            "Env": variables,
            "Cmd": _PAUSE,
            "User": user,
        },
    }


def write_container_base(path: Path, stand_ins: bool) -> None:
    """containerd starts every container from this OCI spec."""
    spec = json.loads(subprocess.check_output(["ctr", "oci", "spec"]))
    # As the CRI plugin's own default: no mount at /run, and limits inherited from the node.
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    spec["process"].pop("rlimits", None)
    source = [_TOOLS, *(ROOT / name for name in ("sdk", "operator", "images", "runtimes"))]
    directories = (
        sorted({"/usr", sys.base_prefix, sys.prefix, *map(str, source)}) if stand_ins else []
    )
    spec["mounts"] += [
        {"destination": directory, "source": directory, "type": "bind", "options": ["rbind", "ro"]}
        for directory in directories
    ]
    path.write_text(json.dumps(spec))


def _busybox_layer(users: str) -> bytes:
    busybox = shutil.which("busybox") or "busybox"
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    links = {f"bin/{name}": "busybox" for name in applets if name != "busybox"}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as layer:
        for name, mode in (("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)):
            layer.addfile(_entry(name, type=tarfile.DIRTYPE, mode=mode))
        layer.addfile(_entry(HOME.lstrip("/"), type=tarfile.DIRTYPE, mode=0o775, uid=1000))
        _add_file(layer, "bin/busybox", Path(busybox).read_bytes())
        if users:
            _add_file(layer, "etc/passwd", users.encode())
        for name, target in {**links, "lib": "usr/lib", "lib64": "usr/lib64"}.items():
            layer.addfile(_entry(name, type=tarfile.SYMTYPE, linkname=target))
    return content.getvalue()


def _add_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    archive.addfile(_entry(name, size=len(content), mode=0o755), io.BytesIO(content))


def _entry(name: str, **fields: object) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry


if __name__ == "__main__":
    work, wanted = Path(sys.argv[1]), sys.argv[2] == "1"
    write_images(work / "images.tar", wanted)
    write_container_base(work / "container-base.json", wanted)
