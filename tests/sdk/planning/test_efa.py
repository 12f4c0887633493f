import pytest

from shunter.api.errors import InvalidInput
from shunter.cli.plan import estimate
from shunter.training.catalogue import shipped_names
from shunter.training.hardware import EFA, HUGE_PAGES
from tests.support.builders import container_of, env_of, planned, pod_of, train_job, with_component

GPU = "nvidia.com/gpu"


def on(component, runtime, nodes=2, limits=None, **trainer):
    trainer |= {"numNodes": nodes} | ({"resourcesPerNode": {"limits": limits}} if limits else {})
    return planned(
        train_job(runtime=runtime, trainer=trainer),
        component and with_component(component, runtime),
    )


@pytest.mark.parametrize(
    ("component", "runtime", "nodes", "limits", "expected"),
    [
        ("p4d", "pretrain-qwen3-14b", 2, {}, (4, "5120Mi")),
        ("p5", "pretrain-qwen3-14b", 1, {}, (32, "5120Mi")),
        ("p5en", "megatron-qwen3-32b", 2, {}, (16, "5120Mi")),
        ("p5", "pretrain-qwen3-4b", 2, {}, (8, "1280Mi")),
        ("p5", "pretrain-qwen3-4b", 1, {}, (None, None)),
        ("p5", "pretrain-qwen3-4b", 2, {GPU: 8}, (32, "5120Mi")),
        ("p4d", "pretrain-qwen3-0.6b", 2, {GPU: 4}, (2, "2560Mi")),
        ("p5", "pretrain-qwen3-14b", 2, {EFA: 31, HUGE_PAGES: "8Gi"}, (31, "8Gi")),
        ("p5", "pretrain-qwen3-14b", 2, {EFA: 0}, (None, None)),
        ("p5", "pretrain", 2, {}, (None, None)),
    ],
)
def test_a_node_gets_its_gpus_share(component, runtime, nodes, limits, expected):
    plan = on(component, runtime, nodes, limits)
    given = container_of(plan, "node")["resources"]["limits"]
    assert (given.get(EFA), given.get(HUGE_PAGES)) == expected
    assert ("FI_PROVIDER" in env_of(plan, "node")) == bool(expected[0])


def test_a_component_reaches_the_gpu_runtimes_and_no_other():
    for name in shipped_names():
        plan = planned(train_job(runtime=name), with_component("p5", name))
        selected = "p5.48xlarge" in pod_of(plan, "node").get("nodeSelector", {}).values()
        assert selected == plan.training.topology.on_gpus, name


def test_the_trainer_alone_gets_the_settings_and_one_zone():
    own = [{"name": "FI_PROVIDER", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}]
    plan = on("p5", "pretrain-qwen3-32b", env=own)
    env = env_of(plan, "node")
    assert env["FI_PROVIDER"] == own[0]["valueFrom"]
    assert env["FI_EFA_USE_DEVICE_RDMA"] == "1"
    assert env["NCCL_SOCKET_IFNAME"] == "^lo"
    assert env["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"
    assert env["SHUNTER_EFA"] == "32"
    assert "topology.kubernetes.io/zone" in str(pod_of(plan, "node")["affinity"])
    assert not [name for name in env_of(plan, "prepare") if "NCCL" in name or "_EFA" in name]
    assert "affinity" not in pod_of(plan, "prepare")


def test_nccls_log_goes_to_a_file_only_where_shunter_reads_it():
    assert "NCCL_DEBUG_FILE" in env_of(on("p5", "pretrain-qwen3-32b"), "node")
    verbose = on("p5", "pretrain-qwen3-32b", env=[{"name": "NCCL_DEBUG", "value": "TRACE"}])
    assert not {"NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS"} & env_of(verbose, "node").keys()
    own = env_of(on(None, "torch-distributed", limits={GPU: 8, EFA: 4}), "node")
    assert own["NCCL_DEBUG"] == "INFO"
    assert own["FI_EFA_USE_HUGE_PAGE"] == "0"
    assert "NCCL_DEBUG_FILE" not in own


def test_the_instance_type_names_the_gpu():
    assert estimate(on("p4d", "pretrain-qwen3-8b"), None, None).device.name == "a100-40gb"
    with pytest.raises(InvalidInput, match=r"a100-40gb.*fp8"):
        on("p4d", "benchmark-llama3.1-8b", args=["dtype=fp8"])
