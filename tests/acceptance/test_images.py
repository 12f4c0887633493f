"""Builds the images from their Dockerfiles on a local base, and runs a job with nothing else."""

import os
import shutil
import sys

import pytest

from shunter.api.version import VERSION
from tests.support.cluster import SCRIPT, Namespace, running_cluster
from tests.support.cluster_finetune import ARGS, s3_job, s3_secret, upload
from tests.support.commands import ROOT, eventually, read_metrics, run, unavailable
from tests.support.tiny import save_rows

pytestmark = [pytest.mark.images, pytest.mark.timeout(3000)]
IMAGES = ("operator", "initializer", "trainer-cpu", "torchtune-cpu")
REGISTRY = "localhost/built"


def debian_with_python():
    root = ROOT / "build/debian"
    if not (root / "usr/bin/python3").exists():
        packages = "--include=python3,python3-venv,ca-certificates"
        run("debootstrap", "--variant=minbase", packages, "bookworm", root, check=True)
    return root


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        unavailable("needs root, and apt-get install buildah debootstrap")
    work = tmp_path_factory.mktemp("images")
    buildah = [ROOT / "hack/cluster/buildah.sh", work]
    container = run(*buildah, "from", "scratch", check=True).stdout.strip()
    run(*buildah, "add", container, debian_with_python(), "/", check=True)
    run(*buildah, "commit", container, "localhost/base:test", check=True)
    for image in IMAGES:
        lock = ROOT / f"images/locks/{image}.txt"
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "-r",
            lock,
            "-d",
            ROOT / "build/wheels",
            check=True,
        )
    flags = "BUILD_FLAGS=--build-arg BASE=localhost/base:test --build-arg PIP_NO_INDEX=1"
    builder = f"BUILDER={buildah[0]} {work}"
    run(
        "make",
        "images",
        f"IMAGES={' '.join(IMAGES)}",
        builder,
        flags,
        f"REGISTRY={REGISTRY}",
        cwd=ROOT,
        check=True,
    )
    for image in IMAGES:
        name = f"{REGISTRY}/shunter-{image}:{VERSION}"
        run(*buildah, "push", name, f"docker-archive:{work}/{image}.tar:{name}", check=True)
    yield sorted(work.glob("*.tar"))
    shutil.rmtree(work)


def test_the_deployment_completes_a_job_while_it_is_replaced(archives, s3, tiny_model, tmp_path):
    with running_cluster(STAND_INS=0) as cluster:
        cluster.require_nodes()
        for archive in archives:
            run(SCRIPT, "load", cluster.work, archive, check=True)
        cluster.kubectl("create", "namespace", "kubeflow-system")
        cluster.kubectl(
            "label", "namespace", "kubeflow-system", "pod-security.kubernetes.io/enforce=restricted"
        )
        cluster.make("deploy", f"REGISTRY={REGISTRY}")
        deployment = ["-n", "kubeflow-system", "deployment/shunter-operator"]
        cluster.kubectl("rollout", "status", *deployment, "--timeout=120s")

        namespace = Namespace(cluster)
        namespace.restrict()
        sources = upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl"))
        job = s3_job(sources, [*ARGS, "model.lora_rank=4", "max_steps=400"], nodes=2)
        job["spec"]["trainer"]["image"] = f"{REGISTRY}/shunter-trainer-cpu:{VERSION}"
        namespace.apply(s3_secret(cluster, s3), job)
        namespace.wait(phase="Training", reason="StepRunning", seconds=300)
        trainers = {pod["metadata"]["uid"] for pod in namespace.pods("node")}
        cluster.kubectl("rollout", "restart", *deployment)
        cluster.kubectl("rollout", "status", *deployment, "--timeout=120s")
        assert namespace.status()["phase"] == "Training"
        assert namespace.wait(phase="Complete", seconds=600)["restarts"] == 0
        assert {pod["metadata"]["uid"] for pod in namespace.pods("node")} == trainers
        assert len(read_metrics(namespace.volume("initializer-job") / "output")) == 400

        tune = s3_job(sources, ["global_batch_size=4", "model.lora_rank=4"], nodes=2)
        tune["metadata"]["name"] = "tune"
        tune["spec"]["runtimeRef"]["name"] = "torchtune-smollm2-135m"
        namespace.apply(tune)
        namespace.wait("tune", phase="Complete", seconds=600)

        cluster.make("undeploy")
        eventually(lambda: not cluster.api.items("/api/v1/namespaces/kubeflow-system/pods"))
        assert namespace.status()["phase"] == "Complete"
        assert namespace.names("PersistentVolumeClaim") == ["initializer-job", "initializer-tune"]
