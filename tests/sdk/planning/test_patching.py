import pytest

from tests.support.builders import (
    INITIALIZER_CLAIM,
    container_of,
    env_of,
    job_of,
    planned,
    pod_of,
    pod_patch,
    refusal,
    runtime,
    step,
    train_job,
)


def test_patches_merge_in_order():
    own = {"nodeSelector": {"a": "1"}, "tolerations": [{"key": "old"}]}
    patches = [
        pod_patch("node", nodeSelector={"b": "1"}, schedulingGates=[{"name": "g"}]),
        pod_patch("node", "example.com/b", nodeSelector={"b": "2"}, tolerations=[{"key": "new"}]),
    ]
    pod = pod_of(planned(train_job(runtimePatches=patches), runtime(step("node", pod=own))), "node")
    assert pod["nodeSelector"] == {"a": "1", "b": "2"}
    assert pod["tolerations"] == [{"key": "new"}]
    assert pod["schedulingGates"] == [{"name": "g"}]


def test_the_older_spellings_mean_the_same():
    fields, targets = {"serviceAccountName": "s", "nodeSelector": {"a": "1"}}, [{"name": "node"}]
    today = planned(train_job(runtimePatches=[pod_patch("node", **fields)]))
    first = planned(train_job(podSpecOverrides=[{"targetJobs": targets, **fields}]))
    second = planned(train_job(podTemplateOverrides=[{"targetJobs": targets, "spec": fields}]))
    assert today.objects() == first.objects() == second.objects()
    assert pod_of(today, "node")["serviceAccountName"] == "s"


def test_the_queue_label_never_reaches_a_job():
    node = step("node")
    node["template"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "q"
    labels = job_of(planned(train_job(), runtime(node)), "node")["metadata"]["labels"]
    assert "kueue.x-k8s.io/queue-name" not in labels


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        (pod_patch("nodes"), 'mean "node"'),
        (pod_patch("node", containers=[{"name": "main"}]), '"main"'),
        (
            pod_patch("node", containers=[{"name": "node", "env": [{"name": "A"}]}]),
            "spec.trainer.env",
        ),
    ],
)
def test_bad_patches(patch, expected):
    error = refusal(planned, train_job(runtimePatches=[patch]))
    assert error.field == "spec.runtimePatches[0]"
    assert expected in error.problem


def test_a_runtime_as_admins_copied_it_in_2025():
    mounts = [{"name": "initializer", "mountPath": f"/workspace/{n}"} for n in ("dataset", "model")]
    command = ["tune", "run", "full_finetune_distributed", "--config llama3_2/1B_full.yaml"]
    volumes = {"volumes": [INITIALIZER_CLAIM]}
    steps = [
        step("dataset-initializer", pod=volumes, container={"volumeMounts": mounts[:1]}),
        step(
            "model-initializer",
            after=["dataset-initializer"],
            pod=volumes,
            container={"volumeMounts": mounts[1:]},
        ),
        step(
            "node",
            after=["model-initializer"],
            pod=volumes,
            container={"volumeMounts": mounts, "command": command},
        ),
    ]
    for early in steps:
        early["template"]["spec"]["template"]["metadata"] = early["template"].pop("metadata")
    job = train_job(initializer={"model": {"storageUri": "hf://a/b"}})
    plan = planned(job, runtime(*steps, policy={"torch": {"numProcPerNode": 2}}))
    node = container_of(plan, "node")
    assert node["command"][-2:] == ["--config", "llama3_2/1B_full.yaml"]
    assert [mount.get("subPath") for mount in node["volumeMounts"]] == ["dataset", "model", None]
    assert env_of(plan, "node")["PET_NPROC_PER_NODE"] == "2"
    assert env_of(plan, "model-initializer") == {"STORAGE_URI": "hf://a/b"}
    assert plan.claim.name == "initializer-job"
