"""Checkpoints as they are published: with a vision tower, with fused experts, and in MXFP4."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shunter.api.errors import InvalidInput
from shunter.training.families import FAMILIES
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.export.results import write_results
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.pretrained import load_pretrained
from shunter_steps.storage.model_source import download_model
from tests.support.exports import trained_and_exported
from tests.support.post_training import ROWS_FOR, lines_of, settings_for
from tests.support.tiny import FEATURES, save_model, save_tokenizer, tiny_sizes, with_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "error:Found missing adapter"
)
TOKENS = torch.arange(40, 80)[None]
STEPS = ["max_steps=2", "global_batch_size=3", "optimizer.lr=1e-2"]
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
_QWEN = {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}}
TOWERS = {
    "gemma3_text": {"vision_config": _TOWER | _SIGLIP, "mm_tokens_per_image": 4},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
}


def save_multimodal(directory, family, dtype=torch.float32):
    # transformers' multimodal Gemma caps no logits.
    text = tiny_sizes(family) | {"final_logit_softcapping": None}
    config = AutoConfig.for_model(
        FAMILIES[family].multimodal_type,
        text_config=text,
        tie_word_embeddings=True,
        **TOWERS[family],
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).to(dtype).save_pretrained(directory)
    save_tokenizer(directory)
    (directory / "preprocessor_config.json").write_text('{"do_resize": true}')
    return with_tensors(directory, lambda t: t.update({"mtp.fc.weight": torch.randn(3, 3)}))


def tensors_in(directory):
    return {
        n: t for path in directory.glob("model*.safetensors") for n, t in load_file(path).items()
    }


def assert_same_logits(plain, ours):
    found = ours(TOKENS, example_lengths=[40], use_cache=False).logits
    torch.testing.assert_close(plain(input_ids=TOKENS).logits, found, atol=2e-4, rtol=0)


@pytest.mark.parametrize("method", [[], ["model.lora_rank=4"]], ids=["full", "lora"])
@pytest.mark.parametrize("family", TOWERS)
def test_the_text_model_is_trained_and_the_tower_is_delivered_unchanged(workspace, family, method):
    before = tensors_in(save_multimodal(workspace.model, family))
    ours = trained_and_exported(workspace, *STEPS, *method)
    after = tensors_in(exported := workspace.output / "model")
    assert {n: t.shape for n, t in after.items()} == {n: t.shape for n, t in before.items()}
    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed
    assert all("language_model." in name for name in changed)
    assert any("vis" in name for name in before)
    assert (exported / "preprocessor_config.json").exists()
    for kind in (AutoModelForImageTextToText, AutoModelForCausalLM):
        assert_same_logits(kind.from_pretrained(exported), ours)
    if method:
        base = AutoModelForImageTextToText.from_pretrained(workspace.model)
        assert_same_logits(PeftModel.from_pretrained(base, workspace.output / "adapter"), ours)
        assert_same_logits(
            load_pretrained(workspace.output / "adapter", str(workspace.model)), ours
        )


def test_a_16_bit_export_keeps_what_the_base_has_in_fp32(workspace):
    def widen(tensors):
        tensors.update({n: t.float() for n, t in tensors.items() if n.endswith("A_log")})

    base = with_tensors(save_multimodal(workspace.model, "qwen3_5_text", torch.bfloat16), widen)
    trained_and_exported(workspace, *STEPS, "dtype=bf16")
    before, after = (
        {name: tensor.dtype for name, tensor in tensors_in(directory).items()}
        for directory in (base, workspace.output / "model")
    )
    assert before == after
    assert (
        AutoConfig.from_pretrained(workspace.output / "model").text_config.dtype == torch.bfloat16
    )


def test_fused_experts_are_read_in_any_rows_and_stay_fused(workspace, tmp_path):
    separate = save_model(tmp_path / "separate", "qwen3_moe")
    plain = AutoModelForCausalLM.from_pretrained(separate)
    plain.save_pretrained(save_model(workspace.model, "qwen3_moe"), save_original_format=False)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    whole = tensors_in(workspace.model)[name].flatten(0, 1)
    for directory in (separate, workspace.model):
        for rows in (slice(None), slice(47, 49), slice(96, 96), slice(100, 500), slice(192, 192)):
            assert BaseWeights(directory).read(f"{name}.weight", rows).equal(whole[rows])
    ours = trained_and_exported(workspace, *STEPS)
    assert tensors_in(workspace.output / "model").keys() == tensors_in(workspace.model).keys()
    assert_same_logits(AutoModelForCausalLM.from_pretrained(workspace.output / "model"), ours)


def test_mxfp4_is_unpacked_as_transformers_does(workspace):
    unpacked = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            size = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*size, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, size, dtype=torch.uint8)
            unpacked[name] = convert_moe_packed_tensors(blocks, scales).float()

    names = tensors_in(save_model(workspace.model, "gpt_oss", intermediate_size=64)).keys()
    config = with_tensors(workspace.model, quantize) / "config.json"
    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    config.write_text(json.dumps(json.loads(config.read_bytes()) | quantized))
    ours = trained_and_exported(workspace, *STEPS, "model.apply_lora_to_mlp=false")
    exported = tensors_in(workspace.output / "model")
    assert exported.keys() == names
    torch.testing.assert_close(
        {name: exported[name] for name in unpacked}, unpacked, atol=0, rtol=0
    )
    assert_same_logits(AutoModelForCausalLM.from_pretrained(workspace.output / "model"), ours)


def test_a_missing_expert_is_named(workspace):
    lost = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    with_tensors(save_model(workspace.model, "mixtral"), lambda tensors: tensors.pop(lost))
    with pytest.raises(StepError, match=r"layers.1.mlp.experts.gate_up_proj.weight has the shape"):
        trained_and_exported(workspace, *STEPS)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", ["gate_up_proj", "down_proj"]),
        ("gpt_oss", ["down_proj", "gate_up_proj"]),
        ("mixtral", ["gate_up_proj"]),
        ("mixtral", ["down_proj"]),
    ],
    ids=str,
)
def test_a_job_goes_on_from_pefts_adapter_for_the_experts(tmp_path, family, targets):
    base, workspace = save_model(tmp_path / "base", family), Workspace(tmp_path / "job")
    parameters = [f"mlp.experts.{name}" for name in targets]
    config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=parameters)
    first = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in filter(lambda each: each.requires_grad, first.parameters()):
        parameter.data += torch.randn_like(parameter) / 10
    first.save_pretrained(tmp_path / "adapter")
    download_model(f"file://{tmp_path}/adapter", "model", workspace.model, None)
    ours = trained_and_exported(workspace, *STEPS, "model.lora_rank=2")
    found = AutoModelForCausalLM.from_pretrained(workspace.model)(TOKENS).logits
    torch.testing.assert_close(found, first(TOKENS).logits, atol=1e-4, rtol=0)
    plain = AutoModelForCausalLM.from_pretrained(base)
    assert_same_logits(PeftModel.from_pretrained(plain, workspace.output / "adapter"), ours)


@pytest.mark.parametrize("family", FEATURES)
@pytest.mark.parametrize(
    "entries",
    [["dpo", "dtype=bf16"], ["kto", "model.quantize_base=true"], ["grpo", "model.lora_rank=8"]],
    ids=lambda entries: entries[0],
)
def test_every_objective_trains_every_family(job, tmp_path, family, entries):
    objective, *others = entries
    others += ["grpo.check_rewards=false"] * (objective == "grpo")
    base = save_model(tmp_path / "base", family)
    run = job(*settings_for(objective), *STEPS, *others, model=base, rows=ROWS_FOR[objective]).run()
    first, second = lines_of(run.workspace)
    assert first["loss"] == pytest.approx({"dpo": 0.693, "kto": 0.5, "grpo": 0}[objective], abs=0.1)
    assert second["grad_norm"] > 0
    write_results(run.workspace)
    assert tensors_in(run.workspace.output / "model").keys() == tensors_in(base).keys()


def test_an_unknown_family_is_refused_before_the_weights_are_fetched(tmp_path, monkeypatch):
    config = save_model(tmp_path / "source") / "config.json"
    config.write_text('{"model_type": "mamba"}')
    monkeypatch.setenv("SHUNTER_CHECK_FAMILY", "true")
    with pytest.raises(InvalidInput, match="mamba models are not supported"):
        download_model(f"file://{config.parent}", "model", tmp_path / "model", None)
    assert not list((tmp_path / "model").iterdir())
