"""A base model whose template closes with a token that it never learnt."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter.protocol.termination import RESUME_VARIABLE
from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import Adjustments, as_trained
from shunter_steps.data.store import TokenStore
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.prepare import __main__ as prepare_step
from shunter_steps.prepare.__main__ import prepare
from tests.support.commands import read_metrics
from tests.support.exports import trained, trained_and_exported
from tests.support.launching import train_all
from tests.support.tiny import save_model, save_rows, with_tensors, with_untrained_closing_token

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CLOSING, END, EMBEDDINGS = 257, 0, "model.embed_tokens.weight"
LORA = ["model.lora_rank=8", "optimizer.lr=1e-2"]
ROWS = [{"question": "Hi", "answer": "ok"}]


def base(workspace, **changes):
    with_untrained_closing_token(save_model(workspace.model, **changes))


def adjustments(workspace, *entries):
    save_rows(workspace.dataset / "rows.jsonl")
    prepare(workspace, parse_settings(entries))
    return Adjustments.read(workspace.prepared)


def with_adapter(workspace):
    original = AutoModelForCausalLM.from_pretrained(workspace.model)
    return PeftModel.from_pretrained(original, workspace.output / "adapter")


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.acceptance)])
def test_the_merged_model_and_the_adapter_stop(workspace, tied):
    base(workspace, tie_word_embeddings=tied, initializer_range=0.4)
    trained_and_exported(workspace, *LORA, "max_steps=60", "global_batch_size=1", rows=ROWS)
    tokenizer = AutoTokenizer.from_pretrained(workspace.output / "adapter")
    turns = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    answer, newline = tokenizer.encode("ok"), tokenizer.encode("\n")
    merged = AutoModelForCausalLM.from_pretrained(workspace.output / "model")
    # peft generates with the base's config, which knows only the end of text.
    for model, ending in ((merged, [CLOSING]), (with_adapter(workspace), [CLOSING, *newline, END])):
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 9}
        output = model.generate(**prompt, **options)
        assert output.sequences[0, prompt["input_ids"].shape[1] :].tolist() == [*answer, *ending]
        assert output.logits[len(answer)][0].softmax(0)[CLOSING] > 0.9  # as one of three: a third


@pytest.mark.parametrize(
    ("family", "tied", "entries"),
    [
        ("gemma", True, []),
        ("llama", True, ["model.use_dora=true"]),
        ("llama", False, ["model.apply_lora_to_output=true"]),
        ("llama", False, ["model.quantize_base=true"]),
    ],
)
def test_the_exports_give_the_trained_logits(workspace, family, tied, entries):
    base(workspace, family=family, tie_word_embeddings=tied)
    model = trained_and_exported(workspace, *LORA, "max_steps=2", *entries)
    tokens = torch.tensor([[256, 40, 41, CLOSING, 42]])
    exports = [AutoModelForCausalLM.from_pretrained(workspace.output / "model")]
    if "model.quantize_base=true" not in entries:
        exports += [with_adapter(workspace), with_adapter(workspace).merge_and_unload()]
    with torch.no_grad():
        expected = model(tokens, example_lengths=[5], use_cache=False).logits
        for export in exports:
            torch.testing.assert_close(export(tokens).logits, expected, atol=1e-4, rtol=0)
    assert not expected[..., CLOSING].allclose(expected[..., 258], atol=0.1)


@pytest.mark.parametrize(
    ("distance", "known", "expected"),
    [
        (0.01, END, [CLOSING]),
        (0.15, END, [CLOSING]),
        (0.01, CLOSING, [CLOSING]),
        (0.15, CLOSING, []),
        (0.6, END, []),
    ],
)
def test_which_closing_tokens_count_as_untrained(workspace, distance, known, expected):
    def move(tensors):
        tensors[EMBEDDINGS][CLOSING] += distance * tensors[EMBEDDINGS][5]

    base(workspace)
    with_tensors(workspace.model, move)
    (workspace.model / "generation_config.json").write_text(f'{{"eos_token_id": {known}}}')
    found = adjustments(workspace)
    assert found.new_tokens == expected
    assert found.end_token == (END if expected and known == END else None)


def test_only_tokens_that_the_data_teaches_get_a_row(workspace):
    base(workspace)
    assert adjustments(workspace).new_tokens == [CLOSING]
    rows = adjustments(workspace, "dataset.train_on_input=true")
    assert rows.new_tokens == [256, CLOSING]
    assert rows.new_rows[0] != rows.new_rows[1]


@pytest.mark.parametrize("form", ["bf16", "bin"])
def test_other_forms_of_the_same_weights_get_the_same_row(workspace, form):
    base(workspace)
    model = AutoModelForCausalLM.from_pretrained(workspace.model, dtype=torch.bfloat16)
    with_tensors(workspace.model, lambda t: t.update({n: t[n].bfloat16().float() for n in t}))
    expected = adjustments(workspace)
    (workspace.model / "model.safetensors").rename(workspace.root / "moved")
    if form == "bin":
        torch.save(model.state_dict(), workspace.model / "pytorch_model.bin")
    else:
        model.save_pretrained(workspace.model, max_shard_size="20KB")
    assert adjustments(workspace) == expected


def test_each_rank_reads_its_part_with_the_new_row(workspace):
    base(workspace)
    weights = BaseWeights(workspace.model, found := adjustments(workspace))
    parts = [weights.read(EMBEDDINGS, rows) for rows in (slice(0, 130), slice(130, 259))]
    changed = (torch.cat(parts) != BaseWeights(workspace.model).read(EMBEDDINGS)).any(dim=1)
    assert changed.nonzero().tolist() == [[CLOSING]]
    assert torch.cat(parts)[CLOSING].tolist() == found.new_rows[0]


@pytest.mark.acceptance
def test_two_processes_equal_one(workspace):
    base(workspace)
    trained(workspace, *(entries := [*LORA, "max_steps=3"]))
    shutil.copytree(workspace.model, (two := Workspace(workspace.root / "two")).model)
    adjustments(two)
    train_all({two.root: entries}, processes=2)
    assert read_metrics(two.output) == pytest.approx(read_metrics(workspace.output), abs=1e-5)


def test_the_end_of_text_follows_whole_answers_only(workspace):
    base(workspace)
    adjustments(workspace, "tokenizer.max_seq_len=50")
    store = as_trained(plain := TokenStore(workspace.prepared))
    examples = [store[index] for index in range(len(store))]
    has_room = (plain.lengths() < 50).tolist()
    assert [example.tokens[-1] == END for example in examples] == has_room
    assert set(has_room) == {True, False}
    assert store.lengths().tolist() == [len(example.is_target) for example in examples]


@pytest.mark.parametrize("adjusted", [True, False], ids=["today", "from-0.1.0"])
def test_a_resumed_run_goes_on_as_it_began(workspace, monkeypatch, adjusted):
    base(workspace)
    entries = [*LORA, "max_steps=4", "save_every_n_steps=2"]
    with monkeypatch.context() as patch:
        if not adjusted:
            patch.setattr(prepare_step, "write_adjustments", lambda *_: None)
        trained(workspace, *entries)
    shutil.copytree(workspace.model, (second := Workspace(workspace.root / "second")).model)
    monkeypatch.setenv(RESUME_VARIABLE, f"file://{workspace.checkpoints}/step-000000002")
    trained_and_exported(second, *entries)
    assert read_metrics(second.output) == read_metrics(workspace.output)
    assert bool(with_adapter(second).peft_config["default"].trainable_token_indices) == adjusted
