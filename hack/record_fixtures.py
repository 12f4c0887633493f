"""Records what a release stores, for the tests of later releases: DIRECTORY [local] [cluster]

Run it at the release's commit, as `python -m hack.record_fixtures tests/fixtures/VERSION`.
tests/fixtures/README.md says what it writes. The data is model-written.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from shunter.backends.local.backend import LocalBackend
from tests.support.builders import train_job
from tests.support.cluster import GATEWAY, Namespace, Operator, free_port, running_cluster
from tests.support.cluster_finetune import s3_job, s3_secret, upload
from tests.support.commands import BIN, ROOT, eventually, shunter
from tests.support.faults import steps_done
from tests.support.s3 import s3
from tests.support.tiny import ROWS, save_model, save_rows
from tests.support.web import Hub, serving

# Stored files name this directory, and the tests put their own in its place.
TOP = Path("/tmp/shunter-recording")
_STEPS = ["max_steps=10", "global_batch_size=4", "dataset.held_out=2"]
_LORA = [*_STEPS, "model.lora_rank=4", "optimizer.lr=1e-2"]
_ONE_CHECKPOINT = ["save_every_n_steps=6"]
_SETTINGS = {
    "lora": [*_LORA, "save_every_n_steps=3", "keep_last_n_checkpoints=3"],
    "full": [*_STEPS, "optimizer.lr=3e-3", *_ONE_CHECKPOINT],
    "qlora": [*_LORA, "model.quantize_base=true", *_ONE_CHECKPOINT],
    "pretrain": [*_STEPS, "optimizer.lr=3e-3", "tokenizer.max_seq_len=32", *_ONE_CHECKPOINT],
    "suspended": ["max_steps=80", "global_batch_size=4", "model.lora_rank=4", "optimizer.lr=3e-3"],
}
_ENDLESS = ["max_steps=100000", "lr_scheduler.num_warmup_steps=2", *_SETTINGS["suspended"][1:]]
_KINDS = ("TrainJob", "ConfigMap", "PersistentVolumeClaim", "Service", "Job")


def record_local(out: Path) -> None:
    os.environ["SHUNTER_HOME"] = str(TOP / "home")
    places = {"export-to": "export", "checkpoints-to": "mirror"}
    delivery = {f"shunter/{key}": f"file://{TOP / name}" for key, name in places.items()}
    hub = Hub({"main": {"rows.jsonl": (TOP / "inputs/rows.jsonl").read_bytes()}})
    with serving(hub.handler()) as endpoint, tempfile.TemporaryDirectory() as hub_home:
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": hub_home, "HF_HUB_DISABLE_XET": 1}
        lora = _job_file("lora", "hf://org/name", delivery)
        shunter("run", "--local", lora, "--output", TOP / "output", env=env, check=True)
    rows, corpus = (f"file://{TOP}/inputs/{name}.jsonl" for name in ("rows", "corpus"))
    for name, dataset in {"full": rows, "qlora": rows, "pretrain": corpus}.items():
        shunter("run", "--local", _job_file(name, dataset), check=True)

    backend, volume = LocalBackend(), _volume("suspended")
    command = [BIN / "shunter", "run", "--local", _job_file("suspended", rows)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
        eventually(lambda: steps_done(volume), 600)
        backend.patch(backend.get("suspended"), {"spec": {"suspend": True}})
        eventually(lambda: backend.get("suspended").status.checkpoint, 600)
        eventually(
            lambda: not any(s.active for s in backend.get("suspended").status.jobs_status or [])
        )
        assert backend.get("suspended").status.phase == "Suspended"
        _pack(TOP, out / "local.tar.xz")
        backend.patch(backend.get("suspended"), {"spec": {"suspend": False}})
    assert client.returncode == 0
    runs = {name: _golden(args, _volume(name)) for name, args in _SETTINGS.items()}
    (out / "losses.json").write_text(_json(runs))


def record_cluster(out: Path) -> None:
    with _installed_cluster() as cluster, _s3_server() as server:
        namespace = Namespace(cluster)
        sources = upload(server, TOP / "inputs/model", TOP / "inputs/rows.jsonl")
        namespace.apply(s3_secret(cluster, server))
        for name, args in {"finished": _SETTINGS["lora"], "running": _ENDLESS}.items():
            job = s3_job(sources, args, nodes=1)
            namespace.apply(job | {"metadata": {"name": name}})
        namespace.wait("running", 900, phase="Training")
        eventually(lambda: namespace.status("running").get("trainerStatus"), 600)
        eventually(lambda: steps_done(namespace.volume("initializer-running")), 600)
        _dump(namespace, "running", out / "cluster-training.yaml")
        namespace.patch("running", suspend=True)
        eventually(lambda: namespace.status("running").get("checkpoint"), 600)
        eventually(lambda: not any(s["active"] for s in namespace.status("running")["jobsStatus"]))
        _dump(namespace, "running", out / "cluster-suspended.yaml")
        namespace.wait("finished", 900, phase="Complete")
        _dump(namespace, "finished", out / "cluster-finished.yaml")

        volumes = {n: namespace.volume(f"initializer-{n}") for n in ("finished", "running")}
        for name, volume in volumes.items():
            shutil.copytree(volume, TOP / "volumes" / name, symlinks=True)
        _pack(TOP / "volumes", out / "cluster-volumes.tar.xz")
        wanted = namespace.status("running")["checkpoint"] + 10
        namespace.patch("running", suspend=False)
        eventually(lambda: steps_done(volumes["running"]) > wanted, 600)
        runs = {"running": _golden(_ENDLESS, volumes["running"], wanted)}
        (out / "cluster-losses.json").write_text(_json(runs))


@contextmanager
def _installed_cluster() -> Iterator[Any]:
    with running_cluster() as cluster:
        cluster.require_nodes()
        cluster.kubectl("apply", "--server-side", "-k", ROOT / "manifests/crds")
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        cluster.kubectl("apply", "--server-side", "-k", ROOT / "runtimes/generated")
        cluster.expose(port := free_port())
        flag = f"--progress-url=https://{GATEWAY}:{port}"
        operator = Operator(cluster.kubeconfig, cluster.work / "operator.log", flag).start()
        try:
            yield cluster
        finally:
            operator.stop()


@contextmanager
def _s3_server() -> Iterator[Any]:
    class Directories:
        def mktemp(self, name: str) -> Path:
            return Path(tempfile.mkdtemp(dir=TOP))

    yield from s3.__wrapped__(Directories())


def _write_inputs() -> None:
    shape = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4}
    save_model(TOP / "inputs/model", **shape)
    save_rows(TOP / "inputs/rows.jsonl")
    texts = [f"{row['instruction']} {row['output']} and stop." for row in ROWS]
    save_rows(TOP / "inputs/corpus.jsonl", [{"text": text} for text in texts * 4])


def _job_file(name: str, dataset: str, annotations: dict[str, str] | None = None) -> Path:
    uris = {"model": f"file://{TOP}/inputs/model", "dataset": dataset}
    job = train_job(
        name,
        "pretrain" if name == "pretrain" else "finetune",
        annotations,
        initializer={kind: {"storageUri": uri} for kind, uri in uris.items()},
        trainer={"args": _SETTINGS[name]},
    )
    (path := TOP / f"inputs/{name}.yaml").write_text(yaml.safe_dump(job))
    return path


def _volume(name: str) -> Path:
    return TOP / f"home/runs/{name}/volumes/initializer-{name}"


def _golden(args: list[str], volume: Path, steps: int | None = None) -> dict[str, Any]:
    lines = (volume / "output/metrics.jsonl").read_text().splitlines()[:steps]
    metrics = [json.loads(line) for line in lines]
    return {"args": args, **{key: [m[key] for m in metrics] for key in ("loss", "grad_norm")}}


def _json(runs: dict[str, Any]) -> str:
    return json.dumps(runs, indent=1) + "\n"


def _dump(namespace: Any, name: str, path: Path) -> None:
    listed = json.loads(namespace.kubectl("get", ",".join(_KINDS), "-o", "json").stdout)["items"]
    objects = [item for item in listed if name in item["metadata"]["name"]]
    path.write_bytes(_checked(path.name, yaml.safe_dump_all(objects).encode()))


def _pack(directory: Path, path: Path) -> None:
    """An archive keeps the hard links and modification times that the cache relies on."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    for file in filter(Path.is_file, directory.rglob("*")):
        if file.suffix == ".log":  # a library's warning names the file that it comes from
            file.write_text(file.read_text().replace(str(ROOT), "/shunter"))
        _checked(str(file), file.read_bytes())
    with tarfile.open(path, "w:xz") as archive:
        for entry in sorted(directory.iterdir()):
            archive.add(entry, entry.name, filter=anonymous)


def _checked(name: str, content: bytes) -> bytes:
    for private in (ROOT, Path.home()):
        if f"{private}/".encode() in content:
            sys.exit(f"{name} names {private}, which belongs in no fixture")
    return content


def main(directory: str, *parts: str) -> None:
    (out := Path(directory).absolute()).mkdir(parents=True, exist_ok=True)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
    for part in parts or ("local", "cluster"):
        TOP.mkdir()
        try:
            _write_inputs()
            {"local": record_local, "cluster": record_cluster}[part](out)
        finally:
            shutil.rmtree(TOP)


if __name__ == "__main__":
    main(*sys.argv[1:])
