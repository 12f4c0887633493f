"""Volumes with the owners that real ones have, under the `restricted` Pod Security level."""

import json
import os

import pytest

from tests.support.builders import claim, runtime, step, train_job
from tests.support.cluster_finetune import ARGS, s3_job, s3_secret, upload
from tests.support.commands import eventually, read_metrics, shunter
from tests.support.tiny import save_rows

OPENSHIFT_ID = 1000680000
WRITE = {
    "image": "localhost/busybox:test",
    "command": ["sh", "-c", "id -u > $SHUNTER_WORKSPACE/user"],
    "resourcesPerNode": {"limits": {"cpu": "100m", "memory": "64Mi"}},
}


def own_code(name, **annotations):
    keys = {f"shunter/{key.replace('_', '-')}": value for key, value in annotations.items()}
    return train_job(name, "torch-distributed", keys, trainer=WRITE)


def shared_volume(namespace, name, owner):
    namespace.apply(claim(name))
    eventually(lambda: namespace.get("PersistentVolumeClaim", name)["spec"].get("volumeName"))
    os.chown(top := namespace.volume(name), owner, owner)
    return top


def as_on_openshift(namespace):
    ranges = [
        f"openshift.io/sa.scc.{name}={OPENSHIFT_ID}/10000"
        for name in ("uid-range", "supplemental-groups")
    ]
    namespace.kubectl("annotate", "namespace", namespace.name, *ranges)
    namespace.restrict()


def early_kubeflow_runtime():
    """It mounts the PVC at the dataset's path, which then becomes a subPath."""
    pod = {
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    }
    container = {
        "volumeMounts": [{"name": "initializer", "mountPath": "/workspace/dataset"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    script = "id -u > /workspace/dataset/user"
    return runtime(step("dataset-initializer", script, claim=True, pod=pod, container=container))


def test_a_job_writes_to_each_kind_of_volume_or_says_why_it_cannot(namespace):
    namespace.restrict()
    shared = shared_volume(namespace, "initializer", 1000)
    roots = shared_volume(namespace, "roots", 0)
    namespace.apply(
        claim("initializer-disk", "ReadWriteOnce"),
        early_kubeflow_runtime(),
        train_job("early"),
        own_code("shared", claim="initializer"),
        own_code("disk", storage_size="1Gi"),
        own_code("refused", claim="roots"),
    )
    for name, path in {"early": "dataset/user", "shared": "user"}.items():
        folder = namespace.wait(name, phase="Complete")["claim"]["folder"]
        assert (shared / folder / path).read_text() == "1000\n"
    namespace.wait("disk", phase="Complete")
    disk = namespace.volume("initializer-disk")
    assert disk.stat().st_uid == 0
    assert (disk / "user").read_text() == "1000\n"

    status = namespace.wait("refused", phase="Failed")
    assert "PVC roots" in status["message"]
    assert "chown 1000" in status["message"]
    assert list(roots.iterdir()) == []


def test_a_pod_gets_the_ids_that_openshift_allots_to_its_namespace(namespace):
    as_on_openshift(namespace)
    namespace.apply(own_code("job", storage_size="1Gi"))
    namespace.wait(phase="Complete")
    assert (namespace.volume("initializer-job") / "user").read_text() == f"{OPENSHIFT_ID}\n"
    context = namespace.pods("node")[0]["spec"]["securityContext"]
    assert context["fsGroup"] == OPENSHIFT_ID
    assert context.get("runAsGroup") is None


@pytest.mark.acceptance
def test_a_model_is_tuned_on_a_shared_volume_by_an_arbitrary_user(
    namespace, cluster, s3, tiny_model, tmp_path
):
    as_on_openshift(namespace)
    top = shared_volume(namespace, "initializer", OPENSHIFT_ID)
    job = s3_job(upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl")), ARGS, nodes=1)
    namespace.apply(s3_secret(cluster, s3), job)
    namespace.wait(phase="Complete", seconds=500)

    assert {path.lstat().st_uid for path in top.rglob("*")} == {OPENSHIFT_ID}
    assert list((top / "cache/downloads").iterdir())
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    shunter("results", "job", out := tmp_path / "out", env=env, check=True)
    assert len(read_metrics(out)) == 10
    assert json.loads((out / "model/config.json").read_text())
