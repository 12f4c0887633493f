from functools import partial

import pytest

import shunter
from shunter.api.errors import InvalidInput
from shunter.backends.local.programs import command_of
from shunter.cli.plan import estimate
from shunter.client.submission import build_submission
from shunter.planning.plan import preview
from shunter.training.catalogue import shipped_names, shipped_runtime
from shunter.training.hardware import EFA, INSTANCE_LABEL, NEURON, NEURON_CORE
from tests.support.builders import (
    container_of,
    env_of,
    planned,
    pod_patch,
    refusal,
    train_job,
    with_component,
)

LLAMA, OWN = "trainium-llama3.1-8b", "trainium-distributed"
PAIRING = "NEURON_LOGICAL_NC_CONFIG"
LAUNCHER = ["python", "-m", "shunter_steps.trainium.launch"]


def trainium(runtime=OWN, instance=None, limits=None, env=None, component=None, **trainer):
    trainer |= {"env": [{"name": name, "value": value} for name, value in (env or {}).items()]}
    trainer |= {"resourcesPerNode": {"limits": limits}} if limits else {}
    patches = [pod_patch("node", nodeSelector={INSTANCE_LABEL: instance})] if instance else []
    job = train_job(runtime=runtime, trainer=trainer, runtimePatches=patches)
    return planned(job, component and with_component(component, runtime))


@pytest.mark.parametrize("name", [name for name in shipped_names() if name.startswith("megatron")])
def test_a_megatron_runtime_is_its_twin_with_another_engine(name):
    plan, twin = (
        planned(train_job(runtime=n)) for n in (name, name.replace("megatron", "pretrain"))
    )
    chosen_by_the_loop = {"batch_size=1", "enable_activation_checkpointing=true"}
    assert set(plan.training.settings) - chosen_by_the_loop == set(twin.training.settings)
    assert plan.training.topology == twin.training.topology.model_copy(
        update={"engine": "megatron", "memory": plan.training.topology.memory}
    )
    assert env_of(plan, "model-initializer") == env_of(twin, "model-initializer")
    assert "fineweb" in env_of(plan, "prepare")["SHUNTER_CORPUS_STORAGE_URI"]
    assert env_of(plan, "node")["SHUNTER_MEGATRON_RECIPE"].endswith("_pretrain_config")


@pytest.mark.parametrize("name", [name for name in shipped_names() if name.startswith("megatron")])
def test_a_megatron_runtime_has_the_host_memory_to_save(name):
    saving, unsaved = (
        estimate(planned(train_job(runtime=name, trainer={"args": args})), None, None).workload
        for args in ([], ["dataset=synthetic"])
    )
    # bf16 weights, fp32 weights and two moments, in blocks of up to twice their size.
    staged = 2 * 14 * saving.shape.parameters / saving.topology.nodes
    assert unsaved.host + staged < saving.host < saving.topology.memory


@pytest.mark.parametrize("component", ["p4d", "p5", "p5en"])
def test_with_efa_nodes_no_runtime_keeps_a_cuda_image_without_efa(component):
    images = {
        container_of(planned(train_job(runtime=n), with_component(component, n)), "node")["image"]
        for n in shipped_names()
    }
    names = {image.removeprefix("localhost/shunter-").partition(":")[0] for image in images}
    names -= {"jax", "xgboost", "deepspeed"}  # these have no variant with EFA
    assert names == {"trainer-efa", "torchtune-efa", "torchtune-cpu", "megatron", "trainium"}


@pytest.mark.parametrize(
    ("arguments", "processes", "interfaces"),
    [
        ({}, 32, 8),
        ({"numNodes": 2}, 32, 8),
        ({"component": "trn2"}, 64, 16),
        ({"component": "trn2", "env": {PAIRING: "1"}}, 128, 16),
        ({"component": "trn2", "limits": {NEURON: 4}}, 16, None),
        ({"limits": {NEURON: 4}}, 8, None),
        ({"limits": {NEURON_CORE: 2}}, 2, None),
        ({"limits": {NEURON_CORE: 32}, "numNodes": 2}, 32, 8),
        ({"instance": "trn1.2xlarge", "limits": {NEURON: 1}}, 2, None),
        ({"numProcPerNode": 8}, 8, 8),
    ],
)
def test_a_process_for_each_core(arguments, processes, interfaces):
    plan = trainium(**arguments)
    limits = container_of(plan, "node")["resources"]["limits"]
    assert env_of(plan, "node")["PET_NPROC_PER_NODE"] == str(processes)
    assert len(limits.keys() & {NEURON, NEURON_CORE}) == 1
    assert limits.get(EFA) == interfaces


def test_one_chip_asks_for_no_more_than_a_trn1_2xlarge_has():
    plan = trainium(instance="trn1.2xlarge", limits={NEURON: 1})
    assert container_of(plan, "node")["resources"]["requests"] == {
        "cpu": "6",
        "memory": "28672Mi",
        NEURON: 1,
    }


def test_the_trainer_alone_gets_the_settings_and_the_jobs_own_win():
    plan = trainium(LLAMA, env={"NEURON_FUSE_SOFTMAX": "0"}, component="trn2")
    env = env_of(plan, "node")
    assert env["NEURON_RT_STOCHASTIC_ROUNDING_EN"] == "0"
    assert env["NEURON_FUSE_SOFTMAX"] == "0"
    assert env["NEURON_COMPILE_CACHE_URL"] == "/workspace/checkpoints/compile-cache"
    assert env["NEURON_CC_FLAGS"].endswith("--logical-nc-config=2")
    for step in ("prepare", "exporter"):
        inherited = [name for name in env_of(plan, step) if name.startswith(("NEURON", "FI_"))]
        assert inherited == ["NEURON_FUSE_SOFTMAX"]
        assert "parallel.tensor=4" in container_of(plan, step)["args"]


def test_the_launcher_goes_before_any_command_but_only_on_a_cluster():
    def function():
        pass

    assert container_of(trainium(LLAMA), "node")["command"][:4] == [*LAUNCHER, "torchrun"]
    own = container_of(trainium(command=["torchrun", "mine.py"], args=["-v"]), "node")
    assert own["command"] == [*LAUNCHER, "torchrun", "mine.py"]
    assert command_of(own) == ["torchrun", "mine.py", "-v"]
    runtime, trainer = shipped_runtime(OWN), shunter.CustomTrainer(function)
    sent = preview(build_submission(runtime, None, trainer, []).job, runtime)
    assert container_of(sent, "node")["command"][:5] == [*LAUNCHER, "python", "-c"]
    with pytest.raises(InvalidInput, match=f"or {OWN}"):
        build_submission(shipped_runtime(LLAMA), None, trainer, [])


NODES, PROCESSES = "spec.trainer.numNodes", "spec.trainer.numProcPerNode"
RESOURCES, ARGS = "spec.trainer.resourcesPerNode", "spec.trainer.args"


@pytest.mark.parametrize(
    ("arguments", "field", "fix"),
    [
        ({"instance": "trn1.2xlarge", "limits": {NEURON: 1}, "numNodes": 2}, NODES, "32xlarge"),
        ({"limits": {NEURON: 1}, "numNodes": 2}, RESOURCES, f"{NEURON}: 16"),
        ({"numProcPerNode": 8, "numNodes": 2}, PROCESSES, "32 processes"),
        ({"limits": {NEURON: 2}}, RESOURCES, "1 or 2"),
        ({"numProcPerNode": 16}, PROCESSES, "1, 2, 8 or 32"),
        ({"numProcPerNode": 8, "component": "trn2"}, PROCESSES, "1, 4, 16 or 64"),
        ({"instance": "trn1.2xlarge"}, RESOURCES, f"{NEURON}: 1"),
        ({"limits": {NEURON: 0}}, RESOURCES, f"{NEURON}: 16"),
        ({"limits": {NEURON: 1, NEURON_CORE: 2}}, RESOURCES, NEURON_CORE),
        ({"instance": "inf2.xlarge"}, 'step "node" nodeSelector', "trn1.32xlarge"),
        ({"env": {PAIRING: "4"}, "component": "trn2"}, "spec.trainer.env", "1 or 2"),
        ({"runtime": LLAMA, "args": ["parallel.tensor=4"]}, ARGS, "1, 2, 8, 16 or 32"),
        ({"runtime": LLAMA, "component": "trn2", "args": ["parallel.tensor=8"]}, ARGS, "4, 16,"),
        ({"runtime": LLAMA, "limits": {NEURON: 1}}, ARGS, "1 or 2"),
        ({"runtime": LLAMA, "args": ["dtype=fp8"]}, ARGS, "bf16"),
        ({"runtime": LLAMA, "numNodes": 3}, ARGS, "120 or 132"),
        ({"runtime": "megatron-qwen3-8b", "args": ["compile=true"]}, ARGS, "compile=true"),
    ],
)
def test_refusals_give_values_that_would_work(arguments, field, fix):
    error = refusal(trainium, **arguments)
    assert error.field == field
    assert fix in error.problem


@pytest.mark.parametrize("nodes", [1, 2])
def test_on_trn2_a_chip_holds_a_replica(nodes):
    found = estimate(trainium(LLAMA, component="trn2", numNodes=nodes), None, None)
    assert (found.workload.settings.tensor, found.workload.replicas) == (4, 16 * nodes)
    assert found.device.holds(found.workload)


def test_with_unpaired_cores_two_chips_are_16_ranks():
    unpaired = partial(trainium, LLAMA, component="trn2", env={PAIRING: "1"})
    assert unpaired(args=["parallel.tensor=8"]).training.topology.processes == 128
    assert "4, 8, 32," in refusal(unpaired, args=["parallel.tensor=16"]).problem
    assert estimate(unpaired(args=["parallel.tensor=8"]), None, None).device.memory == 12 * 2**30


def test_the_estimate_is_for_one_core_and_knows_the_engines_models():
    verdict = estimate(trainium(LLAMA, args=["parallel.tensor=2"]), None, None).verdict
    assert "16.0 GiB" in verdict.message
    assert "parallel.tensor=8" in verdict.message
    with pytest.raises(InvalidInput, match="trn1"):
        estimate(trainium(LLAMA), "h100", None)
    qwen = train_job(runtime=LLAMA, initializer={"model": {"storageUri": "hf://Qwen/Qwen3-8B"}})
    with pytest.raises(InvalidInput, match="qwen3"):
        estimate(planned(qwen), None, None)
