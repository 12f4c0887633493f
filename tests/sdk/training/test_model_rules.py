"""`shunter plan` refuses what `prepare` would, by one rule."""

import json

import pytest

from shunter.api.errors import InvalidInput
from shunter.cli.plan import estimate
from shunter.training.catalogue import known_config
from tests.support.builders import planned, train_job
from tests.support.commands import shunter, write_yaml
from tests.support.tiny import save_model, with_own_head

MODEL, ARGS = "spec.initializer.model", "spec.trainer.args"
LLAMA = known_config("meta-llama/Llama-3.2-1B")
# The sizes of Qwen3-30B-A3B.
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_experts": 128}
EXPERTS |= {"intermediate_size": 6144, "moe_intermediate_size": 768, "vocab_size": 151936}


def estimated(path, runtime="finetune", args=()):
    return estimate(planned(train_job(runtime=runtime, trainer={"args": list(args)})), None, path)


@pytest.mark.parametrize(
    ("changes", "runtime", "args", "field", "named"),
    [
        (EXPERTS, "finetune", [], MODEL, "qwen3_moe"),
        ({"model_type": None}, "finetune", [], MODEL, "model_type"),
        ({"quantization_config": {"bits": 4}}, "finetune", [], MODEL, "quantized"),
        ({"model_type": "phi3"}, "finetune", ["model.lora_rank=8"], ARGS, "q_proj"),
        ({}, "finetune", ["model.apply_lora_to_output=true"], ARGS, "apply_lora_to_output"),
        ({"mlp_bias": True}, "pretrain-qwen3-4b", [], ARGS, "parallel.tensor"),
        ({"model_type": "qwen3"}, "torchtune-llama3.2-1b", [], MODEL, "qwen3"),
        ({"rope_scaling": {"type": "yarn"}}, "megatron-qwen3-0.6b", [], MODEL, "RoPE"),
        ({"rope_scaling": "yarn"}, "torchtune-llama3.2-1b", [], MODEL, "RoPE"),
        ({"model_type": "qwen2"}, "megatron-qwen3-0.6b", [], MODEL, "qwen2"),
        ({"model_type": "qwen3"}, "trainium-llama3.1-8b", [], MODEL, "qwen3"),
        ({"attention_bias": True}, "trainium-llama3.1-8b", [], MODEL, "attention_bias"),
        ({"attention_dropout": 0.1}, "trainium-llama3.1-8b", [], MODEL, "attention_dropout"),
    ],
)
def test_what_a_config_rules_out(tmp_path, changes, runtime, args, field, named):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    with pytest.raises(InvalidInput, match=named) as refusal:
        estimated(tmp_path, runtime, args)
    assert refusal.value.field == field


def test_the_command_counts_no_mixture_of_experts_even_for_a_manifest(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EXPERTS))
    job = train_job(runtime="finetune", initializer={"model": {"storageUri": f"file://{tmp_path}"}})
    done = shunter("plan", write_yaml(tmp_path, job), "-o", "yaml")
    assert (done.returncode, done.stdout) == (2, "")
    assert "qwen3_moe" in done.stderr


def test_an_output_layer_that_the_config_calls_tied_is_counted(tmp_path):
    tied = estimated(save_model(tmp_path)).workload.shape
    untied = estimated(with_own_head(tmp_path)).workload.shape
    assert untied.parameters - tied.parameters == tied.vocabulary * tied.hidden


@pytest.mark.parametrize("content", [b"", b"\xff" * 9, b"\x02" + b"\0" * 7 + b"[]"])
def test_weights_that_cannot_be_read_are_named(tmp_path, content):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InvalidInput) as refusal:
        estimated(tmp_path)
    assert "model.safetensors" in refusal.value.field
