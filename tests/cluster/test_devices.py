"""The accelerator runtimes, on nodes that advertise devices which they do not have."""

import pytest

from shunter.api.version import VERSION
from shunter.training.hardware import EFA, HUGE_PAGES, INSTANCE_LABEL, NEURON
from tests.support.builders import train_job
from tests.support.commands import eventually
from tests.support.overlays import overlaid

GPU, ZONE = "nvidia.com/gpu", "topology.kubernetes.io/zone"


def trainer_alone(overlay, name):
    """The runtime's `node` step, which then needs no download and no claim."""
    runtime = overlaid(overlay, name) | {"kind": "TrainingRuntime"}
    jobset = runtime["spec"]["template"]["spec"]
    (step,) = jobset["replicatedJobs"] = [
        s for s in jobset["replicatedJobs"] if s["name"] == "node"
    ]
    del step["dependsOn"], jobset["volumeClaimPolicies"]
    pod = step["template"]["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "initializer", "emptyDir": {}})
    runtime["metadata"]["name"] = "test"
    return runtime


def nodes_of(namespace):
    return {pod["spec"].get("nodeName") for pod in namespace.pods("node")} - {None}


def waits_for_its_zone(pod):
    return any("pod affinity" in c.get("message", "") for c in pod["status"].get("conditions", []))


@pytest.fixture
def advertise(cluster):
    given = {}

    def patch(node, labels, devices):
        path = f"/api/v1/nodes/{node}"
        cluster.api.request("PATCH", path, {"metadata": {"labels": labels}})
        status = {"capacity": devices, "allocatable": devices}
        cluster.api.request("PATCH", f"{path}/status", {"status": status})

    def advertise(node, instance, zone, devices):
        given[node] = ({INSTANCE_LABEL: instance, ZONE: zone}, devices)
        patch(node, *given[node])

    yield advertise
    for node, (labels, devices) in given.items():
        patch(node, dict.fromkeys(labels), dict.fromkeys(devices))


@pytest.mark.parametrize(
    ("overlay", "name", "instance", "devices", "expected"),
    [
        (
            "p5",
            "megatron-qwen3-32b",
            "p5.48xlarge",
            {GPU: "8", EFA: "32"},
            {"PET_NPROC_PER_NODE=auto", "SHUNTER_GPUS=8", "NCCL_SOCKET_IFNAME=^lo"},
        ),
        pytest.param(
            "default",
            "trainium-llama3.1-8b",
            "trn1.32xlarge",
            {NEURON: "16", EFA: "8"},
            {"PET_NPROC_PER_NODE=32", "NEURON_RT_STOCHASTIC_ROUNDING_EN=0", "FI_EFA_FORK_SAFE=1"},
            marks=pytest.mark.acceptance,
        ),
    ],
    ids=["gpu", "trainium"],
)
def test_two_nodes_start_in_one_zone_with_their_environment(
    namespace, advertise, overlay, name, instance, devices, expected
):
    advertise("node1", instance, "a", devices)
    advertise("node2", instance, "b", devices)
    runtime = trainer_alone(overlay, name)
    (step,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    pod = step["template"]["spec"]["template"]["spec"]
    # A kubelet knows its own CPUs, memory and huge pages, so those cannot be pretended.
    small = {"cpu": "100m", "memory": "64Mi", HUGE_PAGES: 0}
    trainer = {"numNodes": 2, "resourcesPerNode": {"limits": small}}
    # Without a command there is no launcher. The module's name, as $0, still selects the engine.
    words = (main := pod["containers"][0]).pop("command")
    main |= {"image": "localhost/busybox:test", "args": ["sh", "-c", "env; sleep 600", *words[2:]]}
    pod["terminationGracePeriodSeconds"] = 0
    namespace.restrict()
    namespace.apply(runtime, train_job(trainer=trainer))

    eventually(lambda: any(map(waits_for_its_zone, namespace.pods("node"))))
    (first,) = nodes_of(namespace)
    for node in {"node1", "node2"} - {first}:
        advertise(node, instance, "a" if first == "node1" else "b", devices)
    eventually(
        lambda: [pod["status"]["phase"] for pod in namespace.pods("node")] == ["Running"] * 2
    )

    pods = sorted(namespace.pods("node"), key=lambda pod: pod["metadata"]["name"])
    assert nodes_of(namespace) == {"node1", "node2"}
    shared = {"PET_NNODES=2", "PET_MASTER_ADDR=job-node-0-0.job", "FI_EFA_USE_DEVICE_RDMA=1"}
    for rank, pod in enumerate(pods):
        assert devices.items() <= pod["spec"]["containers"][0]["resources"]["requests"].items()
        printed = namespace.kubectl("logs", pod["metadata"]["name"]).stdout.splitlines()
        assert {f"PET_NODE_RANK={rank}", *shared, *expected} <= set(printed)
    namespace.delete("TrainJob", "job")
    eventually(lambda: not namespace.pods("node"))


@pytest.mark.parametrize(
    ("overlay", "name", "instance", "capacity"),
    [
        ("p4d", "pretrain-llama3.1-8b", "p4d.24xlarge", {GPU: 8, EFA: 4, "memory": "1152Gi"}),
        ("p5en", "benchmark-llama3.1-8b", "p5en.48xlarge", {GPU: 8, EFA: 16, "memory": "2Ti"}),
        ("trn2", "trainium-llama3.1-8b", "trn2.48xlarge", {NEURON: 16, EFA: 16, "memory": "2Ti"}),
    ],
    ids=["p4d", "p5en", "trn2"],
)
@pytest.mark.acceptance
def test_a_runtimes_whole_request_fits_its_instance(namespace, overlay, name, instance, capacity):
    """The node has no kubelet, so it can claim any size."""
    api, node = namespace.cluster.api, namespace.name
    capacity = capacity | {"cpu": 96 if overlay == "p4d" else 192, HUGE_PAGES: "10256Mi", "pods": 9}
    status = {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": node, "labels": {INSTANCE_LABEL: instance}}
    api.request("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
    try:
        runtime = trainer_alone(overlay, name)
        namespace.apply(runtime, train_job())
        eventually(lambda: nodes_of(namespace) == {node}, 30)
    finally:
        api.request("DELETE", f"/api/v1/nodes/{node}")


@pytest.mark.acceptance
def test_a_script_on_two_trainium_nodes_goes_through_the_launcher(namespace, advertise):
    for node in ("node1", "node2"):
        advertise(node, "trn1.32xlarge", "a", {NEURON: "16", EFA: "8"})
    script = "echo $PET_NPROC_PER_NODE > /workspace/output/node-$PET_NODE_RANK"
    trainer = {
        "numNodes": 2,
        "image": f"localhost/shunter-trainer:{VERSION}",
        "command": ["sh", "-c", script],
        "resourcesPerNode": {"limits": {"cpu": "500m", "memory": "1Gi"}},
    }
    namespace.apply(train_job(runtime="trainium-distributed", trainer=trainer))
    namespace.wait(phase="Complete", seconds=300)
    written = (namespace.volume("initializer-job") / "output").glob("node-*")
    assert {path.name: path.read_text() for path in written} == {"node-0": "32\n", "node-1": "32\n"}
    for pod in namespace.pods("node"):
        assert (
            "no neuron_parallel_compile"
            in namespace.kubectl("logs", pod["metadata"]["name"]).stdout
        )
