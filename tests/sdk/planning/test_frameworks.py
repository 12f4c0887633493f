"""The contract that every Framework meets."""

import json

import pytest

from shunter.api.base import parse
from shunter.api.errors import Unsupported
from shunter.api.names import Role
from shunter.api.runtime import MLPolicy, Runtime
from shunter.planning.frameworks import FRAMEWORKS
from shunter.planning.frameworks.base import NODE_INDEX
from tests.support.builders import (
    container_of,
    env_of,
    planned,
    pod_of,
    refusal,
    runtime,
    step,
    train_job,
    workers,
)

POLICIES = MLPolicy.model_fields.keys() - {"num_nodes"}


@pytest.fixture(params=FRAMEWORKS)
def key(request):
    return request.param


def runtime_for(key, **policy):
    steps = [step("prepare"), step("node")]
    if key == "mpi":
        steps[1]["name"] = "launcher"
        steps.insert(1, workers())
    return runtime(*steps, policy={key: {}, **policy}, network={"subdomain": "peers"})


def plan_with(key, **trainer):
    return planned(train_job(trainer=trainer), runtime_for(key))


def trainer_of(plan):
    return plan.step(Role.TRAINER).name


def pods(plan):
    return sum(s.jobs[0]["spec"]["parallelism"] for s in plan.steps if s.name != "prepare")


def test_the_jobs_node_count_overrides_the_runtimes(key):
    body = runtime_for(key, numNodes=2)
    default = planned(train_job(), body)
    assert pods(planned(train_job(trainer={"numNodes": 5}), body)) == pods(default) + 3
    assert refusal(plan_with, key, numNodes=0).field == "spec.trainer.numNodes"


def test_the_trainer_gets_a_hostname_that_the_service_resolves(key):
    plan = plan_with(key, numNodes=2)
    assert plan.service["metadata"]["name"] == "peers"
    assert "-0-0.peers" in json.dumps(plan.step(Role.TRAINER).jobs)


def test_the_jobs_command_args_and_variables_are_kept(key):
    plan = plan_with(key, command=["mine"], args=["-v"], env=[{"name": "A", "value": "a"}])
    assert container_of(plan, trainer_of(plan))["command"] == ["mine"]
    assert container_of(plan, trainer_of(plan))["args"] == ["-v"]
    assert env_of(plan, trainer_of(plan))["A"] == "a"
    assert plan.training.topology.runs_own_code


def test_reserved_variables_are_set_and_cannot_be_overridden(key):
    plan = plan_with(key)
    assert env_of(plan, trainer_of(plan)).keys() >= set(FRAMEWORKS[key].reserved)
    for name in FRAMEWORKS[key].reserved:
        error = refusal(plan_with, key, env=[{"name": name, "value": "1"}])
        assert error.field == "spec.trainer.env"
        assert name in error.problem


def test_auxiliary_steps_inherit_no_reserved_variable_port_or_volume(key):
    plan = plan_with(key, numNodes=2)
    assert env_of(plan, "prepare").keys().isdisjoint(FRAMEWORKS[key].reserved)
    assert "ports" not in container_of(plan, "prepare")
    assert "volumes" not in pod_of(plan, "prepare")


def test_planning_is_repeatable_and_leaves_the_runtime_unchanged(key):
    parsed = parse(Runtime, runtime_for(key))
    first, second = (planned(train_job(trainer={"numNodes": 2}), parsed) for _ in range(2))
    assert first.objects() == second.objects()
    assert parsed == parse(Runtime, runtime_for(key))


@pytest.mark.parametrize("policy", sorted(POLICIES - FRAMEWORKS.keys()))
def test_a_policy_without_a_framework_is_unsupported(policy):
    error = refusal(plan_with, policy)
    assert isinstance(error, Unsupported)
    assert error.field == f'runtime "test" mlPolicy.{policy}'


def test_a_runtime_has_one_framework():
    error = refusal(planned, train_job(), runtime_for("xgboost", torch={}))
    assert error.field == 'runtime "test" mlPolicy'


def test_jax_has_one_process_for_each_node_and_a_job_may_override_that():
    assert (
        env_of(plan_with("jax", numNodes=3), "node").items()
        >= {
            "JAX_NUM_PROCESSES": "3",
            "JAX_COORDINATOR_ADDRESS": "job-node-0-0.peers:29500",
        }.items()
    )
    assert env_of(plan_with("jax"), "node")["JAX_PROCESS_ID"] == NODE_INDEX
    own = plan_with("jax", env=[{"name": "JAX_NUM_PROCESSES", "value": "7"}])
    assert env_of(own, "node")["JAX_NUM_PROCESSES"] == "7"


@pytest.mark.parametrize(("gpus", "count"), [(0, "3"), (4, "12")])
def test_xgboost_has_a_worker_for_each_gpu_or_node(gpus, count):
    resources = {"limits": {"nvidia.com/gpu": gpus}}
    plan = plan_with("xgboost", numNodes=3, resourcesPerNode=resources)
    assert env_of(plan, "node")["DMLC_NUM_WORKER"] == count
