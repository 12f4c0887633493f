import pytest

from shunter.api.errors import InvalidInput
from tests.support.builders import (
    container_of,
    env_of,
    job_of,
    planned,
    pod_of,
    runtime,
    step,
    train_job,
)


def test_torch_variables():
    plan = planned(train_job(trainer={"numNodes": 3}), runtime(network={"subdomain": "peers"}))
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    assert env_of(plan, "node") == {
        "PET_NNODES": "3",
        "PET_NPROC_PER_NODE": "1",
        "PET_NODE_RANK": {"fieldRef": {"fieldPath": index}},
        "PET_MASTER_ADDR": "job-node-0-0.peers",
        "PET_MASTER_PORT": "29500",
    }
    spec = job_of(plan, "node")["spec"]
    assert spec["parallelism"] == 3
    assert spec["completions"] == 3
    assert spec["completionMode"] == "Indexed"
    assert container_of(plan, "node")["ports"] == [{"containerPort": 29500}]
    assert pod_of(plan, "node")["subdomain"] == plan.service["metadata"]["name"] == "peers"


def test_shared_memory_is_added_unless_the_runtime_mounts_its_own():
    plan = planned(train_job())
    assert pod_of(plan, "node")["volumes"] == [
        {"name": "shunter-shm", "emptyDir": {"medium": "Memory"}}
    ]
    assert container_of(plan, "node")["volumeMounts"][0]["mountPath"] == "/dev/shm"
    own = step(
        "node",
        pod={"volumes": [{"name": "own", "emptyDir": {}}]},
        container={"volumeMounts": [{"name": "own", "mountPath": "/dev/shm/"}]},
    )
    assert len(pod_of(planned(train_job(), runtime(own)), "node")["volumes"]) == 1


@pytest.mark.parametrize(
    ("wanted", "resources", "expected"),
    [
        (None, {}, "1"),
        (None, {"limits": {"cpu": "2500m"}}, "3"),
        (None, {"requests": {"cpu": 2}, "limits": {"cpu": 4}}, "2"),
        (None, {"limits": {"nvidia.com/gpu": 4}}, "auto"),
        (None, {"limits": {"nvidia.com/gpu": 0}}, "1"),
        (None, {"limits": {"nvidia.com/mig-1g.5gb": 1}}, "1"),
        (2, {"limits": {"nvidia.com/gpu": 4}}, "2"),
        ("auto", {"limits": {"cpu": 2}}, "2"),
        ("cpu", {"limits": {"cpu": 6, "nvidia.com/gpu": 4}}, "6"),
        ("gpu", {}, "gpu"),
    ],
)
def test_processes_per_node(wanted, resources, expected):
    trainer = {"numProcPerNode": wanted, "resourcesPerNode": resources}
    plan = planned(train_job(runtime="torch-distributed", trainer=trainer))
    assert env_of(plan, "node")["PET_NPROC_PER_NODE"] == expected


def test_resources_merge_by_key_and_stay_valid():
    own = {"requests": {"cpu": 1, "memory": "2Gi"}, "limits": {"cpu": 2, "nvidia.com/gpu": 2}}
    wanted = {"requests": {"cpu": 4, "nvidia.com/gpu": 1}, "limits": {"memory": "1Gi"}}
    node = step("node", container={"resources": own})
    plan = planned(train_job(trainer={"resourcesPerNode": wanted}), runtime(node))
    merged = {"cpu": 4, "memory": "1Gi", "nvidia.com/gpu": 1}
    assert container_of(plan, "node")["resources"] == {"requests": merged, "limits": merged}


@pytest.mark.parametrize(
    ("resource", "taint"),
    [("nvidia.com/gpu", "nvidia.com/gpu"), ("aws.amazon.com/neuroncore", "aws.amazon.com/neuron")],
)
def test_accelerator_taints_are_tolerated(resource, taint):
    plan = planned(train_job(trainer={"resourcesPerNode": {"limits": {resource: 1}}}))
    assert [toleration["key"] for toleration in pod_of(plan, "node")["tolerations"]] == [taint]


def test_command_args_and_env_are_replaced_independently():
    own = {"args": ["kept"], "env": [{"name": "A", "valueFrom": {}}, {"name": "B", "value": "b"}]}
    trainer = {
        "command": ["new"],
        "env": [{"name": "C", "value": "c"}, {"name": "A", "value": "a"}],
    }
    plan = planned(train_job(trainer=trainer), runtime(step("node", container=own), policy={}))
    container = container_of(plan, "node")
    assert container["command"] == ["new"]
    assert container["args"] == ["kept"]
    assert container["env"] == [{"name": name, "value": name.lower()} for name in "ABC"]


def test_a_jobs_own_image_keeps_its_working_directory():
    def folder(**trainer):
        plan = planned(train_job(runtime="torch-distributed", trainer=trainer))
        return container_of(plan, "node").get("workingDir")

    assert folder() == "/home/shunter"
    assert folder(image="mine", command=["python", "train.py"]) is None
    assert folder(image="mine", command=["bash", "-c", "read -r -d '' SCRIPT"]) == "/home/shunter"


def test_without_a_policy_the_template_sets_the_node_count():
    plan = planned(train_job(), runtime(step("node", job={"parallelism": 3}), policy={}))
    assert job_of(plan, "node")["spec"]["completions"] == 3


def test_env_injection():
    def injected(*containers):
        policy = {
            "torch": {
                "envInjection": {"targets": [{"jobName": "a", "containerNames": [*containers]}]}
            }
        }
        return planned(train_job(), runtime(step("a"), step("node"), policy=policy))

    assert env_of(injected("a"), "a") == env_of(injected("a"), "node")
    with pytest.raises(InvalidInput, match="envInjection"):
        injected("missing")


def test_on_a_shipped_runtime_a_lone_limit_is_the_request_too():
    trainer = {"resourcesPerNode": {"limits": {"cpu": 32, "nvidia.com/gpu": 8}}}
    plan = planned(train_job(runtime="finetune", trainer=trainer))
    assert container_of(plan, "node")["resources"]["requests"] == {
        "cpu": 32,
        "memory": "2Gi",
        "nvidia.com/gpu": 8,
    }
    assert env_of(plan, "node")["SHUNTER_GPUS"] == "8"
    assert "SHUNTER_GPUS" not in env_of(plan, "prepare")


def test_a_steps_own_ttl_is_dropped():
    plan = planned(train_job(), runtime(step("node", job={"ttlSecondsAfterFinished": 0})))
    assert "ttlSecondsAfterFinished" not in job_of(plan, "node")["spec"]
