"""The files in model/ and adapter/. test_serving.py gives them to other programs."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from shunter.api.names import CORPUS_PREFIX
from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter.training.objectives import parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.export.configs import write_tokenizer
from shunter_steps.export.results import write_results
from shunter_steps.export.weights import write_adapter, write_weights
from shunter_steps.models.layout import Layout
from shunter_steps.prepare.__main__ import prepare
from tests.support.commands import read_metrics
from tests.support.exports import trained, trained_and_exported
from tests.support.tiny import (
    CHATML,
    ROWS,
    plain_loss,
    save_model,
    save_rows,
    save_tokenizer,
    with_own_head,
    with_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
LORA = ["model.lora_rank=4", "max_steps=1"]
TOKENS = torch.arange(40, 60)[None]


def read(path):
    return json.loads(path.read_bytes())


def edit(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def test_both_directories_have_what_older_loaders_read(workspace):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    save_model(workspace.model, rope_parameters=rope)
    edit(workspace.model / "config.json", architectures=None, auto_map={"AutoConfig": "own.Own"})
    edit(workspace.model / "tokenizer_config.json", extra_special_tokens=["<|im_start|>"])
    (workspace.model / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    trained_and_exported(workspace, *LORA, "model.lora_alpha=16")

    for directory in (workspace.output / "model", workspace.output / "adapter"):
        config = read(directory / "tokenizer_config.json")
        assert config["chat_template"] == CHATML
        assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert config["additional_special_tokens"] == ["<|im_start|>"]
        assert "extra_special_tokens" not in config
        assert (directory / "special_tokens_map.json").exists()
        assert AutoTokenizer.from_pretrained(directory).encode("<|im_start|>!") == [256, 0]
        assert GenerationConfig.from_pretrained(directory).eos_token_id == [257]
    assert repr(read(workspace.output / "adapter/adapter_config.json")["lora_alpha"]) == "16"
    config = read(workspace.output / "model/config.json")
    assert config["rope_theta"] == 300
    assert config["rope_scaling"] == {"rope_type": "linear", "type": "linear", "factor": 2}
    assert config["architectures"] == ["LlamaForCausalLM"]
    assert "auto_map" not in config
    reread = AutoConfig.from_pretrained(workspace.output / "model").rope_parameters
    assert rope.items() <= reread.items()


def test_named_templates_and_the_sentencepiece_model_come_along(tmp_path):
    templates = {"default": CHATML, "tool_use": "{{ tools }}"}
    save_tokenizer(tmp_path / "trained", templates)
    (tmp_path / "tokenizer.model").write_bytes(b"pieces")
    write_tokenizer(tmp_path / "trained", tmp_path, out := tmp_path / "out")
    listed = read(out / "tokenizer_config.json")["chat_template"]
    assert {each["name"]: each["template"] for each in listed} == templates
    assert (out / "tokenizer.model").read_bytes() == b"pieces"


def test_with_another_tokenizer_the_ids_are_that_ones(workspace, tiny_model, monkeypatch):
    (workspace.model / "generation_config.json").write_text(
        '{"eos_token_id": 7, "bos_token_id": 8}'
    )
    (workspace.model / "tokenizer.model").write_bytes(b"of the model's own tokenizer")
    corpus = save_rows(workspace.root / "corpus.jsonl", [{"text": "a b c " * 50}])
    monkeypatch.setenv(f"{CORPUS_PREFIX}STORAGE_URI", f"file://{corpus}")
    entries = ["pretrain=true", "max_steps=1", "tokenizer.max_seq_len=16"]
    trained_and_exported(workspace, *entries, f"tokenizer.path=file://{tiny_model}")
    config = GenerationConfig.from_pretrained(workspace.output / "model")
    assert config.bos_token_id is None
    assert config.eos_token_id == [257]
    assert not (workspace.output / "model/tokenizer.model").exists()


@pytest.mark.parametrize("entries", [["max_steps=1"], LORA], ids=["full", "lora"])
def test_an_output_layer_that_the_config_calls_tied_is_kept(workspace, entries):
    base = AutoModelForCausalLM.from_pretrained(with_own_head(workspace.model))
    trained_and_exported(workspace, *entries, "optimizer.lr=1e-9", "global_batch_size=11")
    exported = AutoModelForCausalLM.from_pretrained(workspace.output / "model")
    with torch.no_grad():
        loss = plain_loss(base, AutoTokenizer.from_pretrained(workspace.model), ROWS)
        torch.testing.assert_close(exported(TOKENS).logits, base(TOKENS).logits, atol=1e-4, rtol=0)
    assert read_metrics(workspace.output) == pytest.approx([loss.item()], rel=1e-5)
    assert not exported.config.tie_word_embeddings


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_only_an_output_layer_with_other_values_unties_the_model(workspace, monkeypatch, form):
    monkeypatch.setenv("SHUNTER_CACHE", str(workspace.root / "cache"))
    save_rows(workspace.dataset / "rows.jsonl")
    for change, tied in ((0, True), (1, False)):  # the files' headers are alike

        def add_head(tensors, change=change):
            tensors[HEAD] = tensors[EMBEDDINGS].clone()
            tensors[HEAD][-1, -1] += change
            torch.save(tensors, workspace.model / "pytorch_model.bin")

        with_tensors(save_model(workspace.model), add_head)
        if form == "bin":
            (workspace.model / "model.safetensors").unlink()
        assert prepare(workspace, parse_settings([])).shape.tied == tied


def test_a_weight_that_is_not_finite_leaves_no_model_and_no_adapter(workspace):
    def spoil(tensors):
        tensors[EMBEDDINGS][258, 0] = torch.nan  # a row that no example reads

    with_tensors(save_model(workspace.model, tie_word_embeddings=False), spoil)
    trained(workspace, *LORA)
    before = set(workspace.output.iterdir())
    with pytest.raises(StepError, match=EMBEDDINGS):
        write_results(workspace)
    assert set(workspace.output.iterdir()) == before


class Given:
    def __init__(self, value):
        self.shapes, self._tensor = {"w": (3,)}, torch.tensor([0, value, 1])

    def read_many(self, names):
        return {"w": self._tensor}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(torch.nan, "float32"), (-torch.inf, "float32"), (torch.finfo().max, "bfloat16")],
)
def test_weights_are_checked_in_the_dtype_of_the_export(tmp_path, value, dtype):
    with pytest.raises(StepError, match="w has 1 "):
        write_weights(Given(value), Layout({}), dtype, False, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_adapter_is_checked_too(workspace):
    adapter = {"layer.lora_A.weight": torch.tensor([[torch.inf]])}
    save_model(workspace.model)
    with pytest.raises(StepError, match="lora_A"):
        write_adapter(workspace, adapter, {}, workspace.output)
    assert not list(workspace.output.iterdir())
