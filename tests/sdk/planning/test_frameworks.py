"""The contract that every Framework meets."""

import json

import pytest

from shunter.api.base import parse
from shunter.api.errors import Unsupported
from shunter.api.runtime import MLPolicy, Runtime
from shunter.planning.draft import set_env, set_values
from shunter.planning.frameworks import FRAMEWORKS
from shunter.planning.frameworks.base import NODE_INDEX, Framework, open_port
from tests.support.builders import (
    container_of,
    env_of,
    planned,
    pod_of,
    refusal,
    runtime,
    step,
    train_job,
)


class Peers(Framework):
    """An example in the shape of JAX and XGBoost: every node is told the first one's name."""

    reserved = ("PEERS_FIRST", "PEERS_RANK")

    def configure(self, draft):
        set_values(draft.trainer.main, {"PEERS_FIRST": draft.hostname(draft.trainer)})
        set_env(draft.trainer.main, [{"name": "PEERS_RANK", "valueFrom": NODE_INDEX}])
        open_port(draft.trainer, 29500)


class Launcher(Framework):
    """An example in the shape of MPI: the trainer is one pod, and another step has the nodes."""

    reserved = ("LAUNCHER_HOSTS",)

    def set_nodes(self, draft, nodes):
        draft.steps[0].template["spec"]["parallelism"] = nodes

    def configure(self, draft):
        workers = draft.steps[0]
        hosts = [draft.hostname(workers, pod=pod) for pod in range(workers.pods_per_job)]
        set_values(draft.trainer.main, {"LAUNCHER_HOSTS": ",".join(hosts)})


EXAMPLES = {"xgboost": Peers(), "mpi": Launcher()}
POLICIES = MLPolicy.model_fields.keys() - {"num_nodes"}


@pytest.fixture(params=[*(EXAMPLES | FRAMEWORKS)])
def key(request, monkeypatch):
    monkeypatch.setitem(FRAMEWORKS, request.param, (EXAMPLES | FRAMEWORKS)[request.param])
    return request.param


def runtime_for(key, **policy):
    steps = [step("workers", job={"parallelism": 0}), step("prepare"), step("node")]
    return runtime(*steps, policy={key: {}, **policy}, network={"subdomain": "peers"})


def plan_with(key, **trainer):
    return planned(train_job(trainer=trainer), runtime_for(key))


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
    assert "-0-0.peers" in json.dumps(env_of(plan, "node"))


def test_the_jobs_command_args_and_variables_are_kept(key):
    plan = plan_with(key, command=["mine"], args=["-v"], env=[{"name": "A", "value": "a"}])
    assert container_of(plan, "node")["command"] == ["mine"]
    assert container_of(plan, "node")["args"] == ["-v"]
    assert env_of(plan, "node")["A"] == "a"
    assert plan.training.topology.runs_own_code


def test_reserved_variables_are_set_and_cannot_be_overridden(key):
    assert env_of(plan_with(key), "node").keys() >= set(FRAMEWORKS[key].reserved)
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


def test_a_runtime_has_one_framework(monkeypatch):
    monkeypatch.setitem(FRAMEWORKS, "xgboost", Peers())
    error = refusal(planned, train_job(), runtime_for("xgboost", torch={}))
    assert error.field == 'runtime "test" mlPolicy'
