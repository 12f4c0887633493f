"""The contract of an EngineSpec."""

import pytest

from shunter.api.errors import InvalidInput
from shunter.training.catalogue import known_config, shipped_names
from shunter.training.engines import ENGINES, estimate_workload
from shunter.training.objectives import OBJECTIVES, parse_settings
from shunter.training.topology import Topology
from tests.support.builders import planned, train_job

LLAMA = known_config("meta-llama/Llama-3.1-8B")
pytestmark = pytest.mark.parametrize("name", ENGINES)


def settings_for(engine, *entries):
    return engine.parse_settings(
        [f"objective={next(iter(engine.objectives or OBJECTIVES))}", *entries]
    )


def test_a_shipped_runtime_runs_it(name):
    plans = (planned(train_job(runtime=runtime)) for runtime in shipped_names())
    assert ENGINES[name].name == name
    assert name in (plan.training.topology.engine for plan in plans)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_refuses_exactly_the_objectives_that_it_does_not_list(name, objective):
    rewards = ["grpo.rewards=[length]"] * (objective == "grpo")
    engine, settings = ENGINES[name], parse_settings([f"objective={objective}", *rewards])
    if objective in (engine.objectives or OBJECTIVES):
        engine.validate(settings, None)
    else:
        with pytest.raises(InvalidInput, match=f"objective={objective}"):
            engine.validate(settings, None)


def test_a_bad_setting_or_model_is_refused_with_its_field(name):
    engine = ENGINES[name]
    with pytest.raises(InvalidInput, match="epochs") as refusal:
        settings_for(engine, "epochs=0")
    assert refusal.value.field == "trainer.args"
    with pytest.raises(InvalidInput, match="mamba") as refusal:
        engine.validate_model(LLAMA | {"model_type": "mamba"}, settings_for(engine), Topology())
    assert refusal.value.field == "spec.initializer.model"


def test_its_estimate_holds_the_model_and_responds_to_the_run(name):
    def workload(nodes, *entries):
        topology = Topology(engine=name, nodes=nodes, on_gpus=True)
        settings = settings_for(ENGINES[name], *entries)
        shape = ENGINES[name].validate_model(LLAMA, settings, topology)
        return estimate_workload(shape, settings, topology)

    alone, in_bf16 = workload(1), 2 * 8_030_000_000
    assert alone.device >= alone.floor > 3 * in_bf16  # the weights and two moments
    assert alone.checkpoint > 2.99 * in_bf16
    assert workload(8).device < alone.device
    assert workload(1, "tokenizer.max_seq_len=512").device <= alone.device
