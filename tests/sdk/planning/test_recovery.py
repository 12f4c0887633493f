import pytest

from shunter.api.annotations import StallLimits
from shunter.planning.jobs import for_attempt
from tests.support.builders import (
    container_of,
    env_of,
    job_of,
    planned,
    pod_of,
    pod_patch,
    refusal,
    runtime,
    train_job,
)


def plan_of(name="finetune", own=None, spec=None, **annotations):
    keys = {f"shunter/{key.replace('_', '-')}": value for key, value in annotations.items()}
    return planned(train_job(runtime=name, annotations=keys, **spec or {}), own)


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("finetune", 10),
        ("torchtune-llama3.2-1b", 10),
        ("pretrain", 100),
        ("megatron-qwen3-8b", 100),
        ("trainium-llama3.1-8b", 100),
        ("torch-distributed", 0),
    ],
)
def test_every_shipped_runtime_restarts_and_leaves_a_lost_node(name, budget):
    plan = plan_of(name)
    assert plan.max_restarts == budget
    assert plan_of(name, max_restarts=" 3").max_restarts == 3
    waits = [
        t["tolerationSeconds"] for t in pod_of(plan, "node")["tolerations"] if "node." in t["key"]
    ]
    marks = job_of(plan, "node")["spec"]["template"]["metadata"]["annotations"]
    assert waits == [30, 30]
    assert marks["karpenter.sh/do-not-disrupt"] == "true"


def test_another_runtime_keeps_jobsets_rules_unless_it_asks():
    assert plan_of("test").max_restarts is None
    assert "tolerations" not in pod_of(plan_of("test"), "node")
    assert plan_of("test", max_restarts="2").max_restarts == 2
    default = {"shunter/max-restarts": "2"}
    recipe = runtime(failurePolicy={"maxRestarts": 1}, annotations=default)
    assert plan_of("test", recipe).max_restarts is None


def test_the_jobs_own_timeouts_win():
    patient = {"key": "node.kubernetes.io/unreachable", "operator": "Exists"}
    patch = pod_patch("node", tolerations=[patient], terminationGracePeriodSeconds=90)
    plan = plan_of(spec={"runtimePatches": [patch]})
    assert [t for t in pod_of(plan, "node")["tolerations"] if t["key"] == patient["key"]] == [
        patient
    ]
    assert env_of(plan, "node")["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "90"


def test_each_restart_and_each_resumption_is_a_later_attempt():
    job = for_attempt(job_of(plan_of(), "node"), 2, resumes=3)
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {"name": "SHUNTER_ATTEMPT", "value": "5"} in variables
    assert {"name": "SHUNTER_RESTARTS", "value": "2"} in variables


def test_the_trainer_gets_credentials_only_to_mirror():
    plan = plan_of(checkpoints_to="s3://b/$(HOME)", resume_from="s3://b/a", credentials="keys")
    for name in ("prepare", "node", "exporter"):
        assert env_of(plan, name)["SHUNTER_CHECKPOINTS_TO"] == "s3://b/$$(HOME)"
        assert ("SHUNTER_RESUME_FROM" in env_of(plan, name)) == (name == "prepare")
        assert [s["secretRef"]["name"] for s in container_of(plan, name)["envFrom"]] == ["keys"]
    assert "envFrom" not in container_of(
        plan_of(resume_from="s3://b/a", credentials="keys"), "node"
    )


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        ("", (3600, None, 1800)),
        ("90", (3600, 90, 1800)),
        (" 5 Min ", (3600, 300, 1800)),
        ("2h", (7200, 7200, 7200)),
        ("Start=1h30m; step=45s, save=10m", (5400, 45, 600)),
    ],
)
def test_stall_limits(text, limits):
    assert tuple(StallLimits.of(text).model_dump().values()) == limits


@pytest.mark.parametrize(
    ("name", "key", "value", "fragment"),
    [
        ("finetune", "max-restarts", "-1", "0"),
        ("finetune", "max-restarts", "many", "integer"),
        ("finetune", "stall-timeout", "0", "10m"),
        ("finetune", "stall-timeout", "load=5m", "start=2h"),
        ("finetune", "stall-timeout", "5m,step=6m", "start=2h"),
        ("finetune", "checkpoints-to", "hf://a/b", "s3://"),
        ("finetune", "resume-from", "file://./a", "--local"),
        ("torch-distributed", "resume-from", "s3://b", "finetune"),
    ],
)
def test_bad_annotations(name, key, value, fragment):
    error = refusal(plan_of, name, **{key: value})
    assert error.field == f"metadata.annotations.shunter/{key}"
    assert fragment in error.problem
