"""The launcher, the workers and the hostfile of an MPI job."""

import pytest

from tests.support.builders import (
    container_of,
    env_of,
    job_of,
    planned,
    pod_of,
    refusal,
    runtime,
    shipped,
    step,
    train_job,
)

NAME = "deepspeed-distributed"


def plan_with(body=None, **trainer):
    return planned(train_job(runtime=NAME, trainer=trainer), body)


def hostfile(plan):
    annotations = job_of(plan, "launcher")["spec"]["template"]["metadata"]["annotations"]
    return annotations["shunter/hostfile"].splitlines()


def test_a_launcher_that_trains_is_the_first_node():
    plan = plan_with(numNodes=3, resourcesPerNode={"limits": {"nvidia.com/gpu": 4}})
    hosts = ["launcher-0-0", "node-0-0", "node-0-1"]
    assert hostfile(plan) == [f"job-{host}.job slots=4" for host in hosts]
    assert container_of(plan, "node")["resources"] == container_of(plan, "launcher")["resources"]


def test_a_launcher_that_does_not_train_is_not_a_node():
    body = shipped(NAME).manifest()
    body["spec"]["mlPolicy"]["mpi"]["runLauncherAsNode"] = False
    plan = plan_with(body, numNodes=2, numProcPerNode=3)
    assert hostfile(plan) == [f"job-node-0-{pod}.job slots=3" for pod in (0, 1)]


def test_one_node_is_one_pod():
    plan = plan_with(numNodes=1)
    assert job_of(plan, "node")["spec"]["parallelism"] == 0
    assert "initContainers" not in pod_of(plan, "launcher")


def test_the_jobs_image_and_variables_reach_the_workers_and_its_command_does_not():
    plan = plan_with(numNodes=2, image="mine", command=["go"], env=[{"name": "A", "value": "a"}])
    assert container_of(plan, "node")["image"] == "mine"
    assert env_of(plan, "node")["A"] == "a"
    assert "sshd" in container_of(plan, "node")["command"][-1]


def test_both_mount_the_secret_and_the_plan_holds_no_key():
    plan = plan_with(numNodes=2)
    assert plan.ssh_secret.keys().isdisjoint({"data", "stringData"})
    for name in ("launcher", "node"):
        secrets = [
            v["secret"]["secretName"] for v in pod_of(plan, name)["volumes"] if "secret" in v
        ]
        assert secrets == [plan.ssh_secret["metadata"]["name"]]


def test_a_gang_holds_the_launcher_and_the_workers():
    body = shipped(NAME).manifest()
    body["spec"]["podGroupPolicy"] = {"coscheduling": {}}
    plan = plan_with(body, numNodes=3)
    assert plan.pod_group["spec"]["minMember"] == 3
    assert [step.depends_on for step in plan.steps] == [[], []]


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "for the workers"), ({"mpiImplementation": "MPICH"}, "OpenMPI")],
)
def test_a_runtime_that_cannot_work_is_refused(options, words):
    error = refusal(planned, train_job(), runtime(step("node"), policy={"mpi": options}))
    assert words in error.problem
