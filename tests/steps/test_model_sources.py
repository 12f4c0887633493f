"""An adapter or a job's results as the model of the next job."""

import json
import logging
import shutil

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from shunter_steps.core.downloads import download_record
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.prepare.adapter import merge_adapter
from shunter_steps.prepare.preview import preview
from shunter_steps.storage.model_source import download_model
from tests.support.exports import trained_and_exported
from tests.support.tiny import save_model, save_rows, save_tokenizer
from tests.support.web import COMMIT, Hub, serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(40, 60)[None]


def files_in(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def logits(model):
    loaded = model if callable(model) else AutoModelForCausalLM.from_pretrained(model)
    return loaded.eval()(TOKENS).logits


def save_adapter(base, directory, **options):
    config = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(directory)
    return model


def edit(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def merged(uri, directory):
    download_model(uri, "model", directory, None)
    merge_adapter(directory)
    return directory


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"use_dora": True}),
        (True, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        (True, {"trainable_token_indices": [41, 257]}),
        (False, {"trainable_token_indices": {"lm_head": [257]}}),
        (False, {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    ],
    ids=str,
)
def test_a_merged_adapter_gives_pefts_logits(tmp_path, monkeypatch, tied, options):
    monkeypatch.setattr("shunter_steps.prepare.adapter._BYTES_PER_FILE", 40_000)
    base = save_model(tmp_path / "base", tie_word_embeddings=tied)
    expected = logits(save_adapter(base, tmp_path / "adapter", **options))
    shutil.copy(base / "config.json", tmp_path / "adapter")
    for _ in range(2):  # a step may run again
        merge_adapter(merged(f"file://{tmp_path}/adapter", tmp_path / "job"))
        torch.testing.assert_close(logits(tmp_path / "job"), expected, atol=1e-4, rtol=1e-4)
    assert (expected - logits(base)).abs().max() > 0.1


@pytest.mark.parametrize(("alpha", "dtype"), [(6, torch.bfloat16), (0.006, torch.float32)])
def test_a_small_change_is_not_rounded_away(tmp_path, alpha, dtype):
    base = save_model(tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    save_adapter(base, tmp_path / "adapter")
    edit(tmp_path / "adapter", lora_alpha=alpha)
    weights = BaseWeights(merged(f"file://{tmp_path}/adapter", tmp_path / "job"))
    assert weights.read("model.layers.0.mlp.up_proj.weight").dtype == dtype


@pytest.mark.parametrize(
    ("options", "changes", "expected"),
    [
        ({"modules_to_save": ["lm_head"]}, {}, "lm_head, which is tied"),
        ({"lora_bias": True}, {}, "bias is not a LoRA"),
        ({}, {"init_lora_weights": "pissa"}, "by its init_lora_weights"),
        ({}, {"base_model_name_or_path": "/gone"}, "does not exist.*ADAPTER_BASE_URI"),
        ({}, {"base_model_name_or_path": None}, "ADAPTER_BASE_URI"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(
    tmp_path, tiny_model, options, changes, expected
):
    save_adapter(tiny_model, tmp_path / "adapter", **options)
    edit(tmp_path / "adapter", **changes)
    with pytest.raises(StepError, match=expected):
        merged(f"file://{tmp_path}/adapter", tmp_path / "job")


def test_another_base_can_be_named_and_must_fit(tmp_path, tiny_model, monkeypatch):
    save_adapter(tiny_model, tmp_path / "adapter")
    other = save_model(tmp_path / "other", intermediate_size=64)
    monkeypatch.setenv("ADAPTER_BASE_URI", f"file://{other}")
    with pytest.raises(StepError, match="does not fit its base"):
        merged(f"file://{tmp_path}/adapter", tmp_path / "job")


def test_a_published_adapter_cannot_name_the_users_disk(
    tmp_path, tiny_model, monkeypatch, no_hub_login
):
    save_adapter(tiny_model, tmp_path / "adapter")
    with serving(Hub({"main": files_in(tmp_path / "adapter")}).handler()) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        with pytest.raises(StepError, match="cannot be fetched from here"):
            merged("hf://org/name", tmp_path / "job")


def test_the_preview_uses_an_adapters_own_template(tmp_path, tiny_model, caplog, monkeypatch):
    monkeypatch.setattr("shunter_steps.core.step.log.filters", [])
    caplog.set_level(logging.INFO)
    save_adapter(tiny_model, tmp_path / "adapter")
    template = (tiny_model / "chat_template.jinja").read_text().replace("<|im_start|>", "Says ")
    save_tokenizer(tmp_path / "adapter", template)
    preview(f"file://{save_rows(tmp_path / 'a.jsonl')}", f"file://{tmp_path}/adapter", [])
    assert "| Says user" in caplog.text


def test_jobs_go_on_from_results_and_adapters_and_name_the_true_base(
    tmp_path, tiny_model, monkeypatch, no_hub_login
):
    def job(name, uri):
        workspace = Workspace(tmp_path / name)
        workspace.output.mkdir(parents=True)
        download_model(uri, "model", workspace.model, None)
        trained_and_exported(workspace, "model.lora_rank=2", "max_steps=1", "optimizer.lr=0.01")
        card = (workspace.output / "model/README.md").read_text()
        assert yaml.safe_load(card.split("---")[1])["base_model"] == "org/name"
        assert f"`org/name` at `{COMMIT}`" in card
        return workspace

    revisions = dict.fromkeys(["main", COMMIT], files_in(tiny_model))
    with serving(Hub(revisions).handler()) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        first = job("first", "hf://org/name")
        second = job("second", f"file://{first.output}/adapter")
        again = merged(f"file://{second.output}/adapter", tmp_path / "again")
    third = job("third", f"file://{first.output}/")
    torch.testing.assert_close(logits(second.model), logits(first.output / "model"))
    torch.testing.assert_close(logits(again), logits(second.output / "model"))
    weights = "model.safetensors"
    assert files_in(third.model)[weights] == files_in(first.output / "model")[weights]
    assert download_record(third.model)["address"] == f"file://{first.output}/model"


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"trainable_token_indices": [41, 257]},
        {"modules_to_save": ["norm"]},
    ],
    ids=str,
)
def test_an_adapter_trained_on_an_adapter_works_on_the_first_base(tmp_path, tiny_model, options):
    save_adapter(tiny_model, tmp_path / "adapter", **options)
    (workspace := Workspace(tmp_path / "job")).output.mkdir(parents=True)
    download_model(f"file://{tmp_path}/adapter", "model", workspace.model, None)
    trained_and_exported(workspace, "model.lora_rank=2", "max_steps=1", "optimizer.lr=0.01")
    config = json.loads((workspace.output / "adapter/adapter_config.json").read_bytes())
    base = AutoModelForCausalLM.from_pretrained(config["base_model_name_or_path"])
    found = logits(PeftModel.from_pretrained(base, workspace.output / "adapter"))
    torch.testing.assert_close(found, logits(workspace.output / "model"), atol=1e-4, rtol=1e-4)
    assert (found - logits(workspace.model)).abs().max() > 0.01
