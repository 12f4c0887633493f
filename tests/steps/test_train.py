import json
import shutil
from statistics import fmean

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftConfig, PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from shunter.training.objectives import parse_settings
from shunter.training.topology import Topology
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace, write_record
from shunter_steps.data.store import TokenStore
from shunter_steps.export import weights
from shunter_steps.export.results import write_results as export
from shunter_steps.models.world import World, joined_world
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.train.__main__ import train
from tests.support.commands import read_metrics
from tests.support.launching import train_all
from tests.support.loop_job import steps_alone
from tests.support.tiny import CHATML, ROWS, plain_loss, save_model, save_rows

# Eleven rows make batches of 5, 5 and 1, so one rank sometimes has nothing to do.
COMMON = ["max_steps=10", "global_batch_size=5"]
FULL, LORA = ["optimizer.lr=1e-3"], ["model.lora_rank=4", "optimizer.lr=1e-2"]
CASES = {
    "full": FULL,
    "lora": LORA,
    "checkpointed": [*LORA, "enable_activation_checkpointing=true"],
    "dropout": [*LORA, "model.lora_dropout=0.3"],
    "dropout-again": [*LORA, "model.lora_dropout=0.3"],
    "dora": [*LORA, "model.use_dora=true"],
    "qlora": [*LORA, "model.quantize_base=true"],
    "qdora": [*LORA, "model.quantize_base=true", "model.use_dora=true"],
    "held-out": [*FULL, "dataset.held_out=3", "run_val_every_n_steps=4"],
    "bf16-qlora": [
        *LORA,
        "model.quantize_base=true",
        "dtype=bf16",
        "enable_activation_checkpointing=true",
    ],
    "bf16": [*LORA, "dtype=bf16"],
    "bf16-full": [*FULL, "dtype=bf16"],
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def launch(directory, model, processes, batch_size, gpus=False):
    workspaces = {name: Workspace(directory / name) for name in CASES}
    for workspace in workspaces.values():
        shutil.copytree(model, workspace.model)
        save_rows(workspace.dataset / "rows.jsonl")
        workspace.output.mkdir()
        prepare(workspace, parse_settings([]))
    work = {directory / name: [*COMMON, f"batch_size={batch_size}", *CASES[name]] for name in CASES}
    train_all(work, processes, gpus)
    return workspaces


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Its rows are whole blocks of 64, so bitsandbytes alone rounds them just as Shunter does."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    return save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", initializer_range=0.1, **sizes)


@pytest.fixture(scope="module")
def one(tmp_path_factory, qwen3):
    return launch(tmp_path_factory.mktemp("one"), qwen3, processes=1, batch_size=5)


@pytest.fixture(scope="module")
def two(tmp_path_factory, qwen3):
    return launch(tmp_path_factory.mktemp("two"), qwen3, processes=2, batch_size=2)


def test_long_rope_goes_by_each_examples_own_length(workspace):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    save_model(workspace.model, "phi3", rope_parameters=rope, original_max_position_embeddings=60)
    packed, alone = (
        steps_alone(workspace, "max_steps=1", "global_batch_size=11", f"batch_size={size}")[0].loss
        for size in (11, 1)
    )
    model = AutoModelForCausalLM.from_pretrained(workspace.model)
    tokenizer, store = (
        AutoTokenizer.from_pretrained(workspace.model),
        TokenStore(workspace.prepared),
    )
    losses = [plain_loss(model, tokenizer, [row]).item() for row in ROWS]
    targets = [int(store[index].is_target.sum()) for index in range(len(ROWS))]
    assert store.lengths().min() < 60 < store.lengths().max()
    assert [packed, alone] == pytest.approx([fmean(losses, targets)] * 2, rel=1e-5)


@pytest.mark.parametrize("form", ["shards", "bin"])
def test_other_forms_of_the_same_weights(workspace, form):
    expected = steps_alone(workspace, "max_steps=1")[0].loss
    model = AutoModelForCausalLM.from_pretrained(workspace.model)
    (workspace.model / "model.safetensors").rename(workspace.root / "moved")
    if form == "bin":
        torch.save(model.state_dict(), workspace.model / "pytorch_model.bin")
    else:
        model.save_pretrained(workspace.model, max_shard_size="20KB")
    assert steps_alone(workspace, "max_steps=1")[0].loss == expected


@pytest.mark.acceptance
def test_a_traced_adapter_in_bf16_follows_the_plain_one(tmp_path, qwen3):
    """The benchmark's settings on a GPU."""
    work = {
        tmp_path / flag: [*COMMON, *CASES["bf16"], f"compile={flag}"] for flag in ("true", "false")
    }
    for workspace in map(Workspace, work):
        shutil.copytree(qwen3, workspace.model)
        save_rows(workspace.dataset / "rows.jsonl")
        prepare(workspace, parse_settings([]))
    train_all(work, 1, torch.cuda.is_available())
    traced, plain = (read_metrics(Workspace(directory).output) for directory in work)
    assert (len(traced), traced) == (10, pytest.approx(plain, abs=0.05))


@pytest.mark.parametrize("key", ["loss", "grad_norm"])
@pytest.mark.parametrize("case", ["full", "lora", "checkpointed", "dora", "qlora", "qdora"])
def test_two_processes_equal_one(one, two, case, key):
    expected = read_metrics(one[case.replace("checkpointed", "lora")].output, key)
    assert len(expected) == 10
    assert read_metrics(two[case].output, key) == pytest.approx(expected, abs=1e-5, rel=1e-5)


def test_the_same_layout_repeats_bit_for_bit_even_with_dropout(two):
    losses = read_metrics(two["dropout"].output)
    assert read_metrics(two["dropout-again"].output) == losses != read_metrics(two["lora"].output)


@pytest.mark.parametrize(
    ("case", "exact"), [("bf16", "lora"), ("bf16-qlora", "qlora"), ("bf16-full", "full")]
)
def test_bf16_follows_fp32_and_is_exported_as_bf16(one, two, case, exact):
    for world in (one, two):
        assert read_metrics(world[case].output) == pytest.approx(
            read_metrics(one[exact].output), abs=0.1
        )
    export(two[case])
    assert AutoModelForCausalLM.from_pretrained(two[case].output / "model").dtype == torch.bfloat16


@needs_gpu
def test_cuda_follows_the_cpu(one, tmp_path, qwen3):
    on_gpus = launch(tmp_path, qwen3, min(2, torch.cuda.device_count()), 2, gpus=True)
    for case in ("full", "lora", "checkpointed", "dora", "qlora"):
        assert read_metrics(on_gpus[case].output) == pytest.approx(
            read_metrics(one[case].output), abs=0.1
        )


@pytest.mark.parametrize("method", ["full", "lora", "dora", "qlora", "qdora"])
def test_the_exported_model_and_adapter_give_the_trained_logits(two, qwen3, method, monkeypatch):
    monkeypatch.setattr(weights, "ELEMENTS_PER_FILE", 30_000)
    export(workspace := two[method])
    tokens, trained = torch.load(workspace.root / "logits.pt")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": four_bits, "device_map": "cpu"} if method[0] == "q" else {}
    base = AutoModelForCausalLM.from_pretrained(qwen3, **options)
    base = base.dequantize() if options else base  # its CPU kernel may compute in bf16
    merged, faults = AutoModelForCausalLM.from_pretrained(
        workspace.output / "model", output_loading_info=True
    )
    with torch.no_grad():
        assert (base(tokens).logits - trained).abs().max() > 0.1
        adapted = (
            []
            if method == "full"
            else [PeftModel.from_pretrained(base, workspace.output / "adapter")]
        )
        for model in (merged, *adapted):
            torch.testing.assert_close(model(tokens).logits, trained, atol=1e-4, rtol=0)
    assert not any(faults.values())
    assert len(list(workspace.output.glob("model/*.safetensors"))) > 1
    assert (workspace.output / "adapter").exists() == (method != "full")
    assert json.loads(workspace.summary.read_text())["method"] == method
    events = EventAccumulator(str(workspace.output / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(read_metrics(workspace.output))


def test_qlora_takes_rows_of_any_length(workspace):
    exact, rounded = (
        steps_alone(workspace, "max_steps=1", *LORA, f"model.quantize_base={quantized}")[0].loss
        for quantized in (False, True)
    )
    assert 0 < abs(exact - rounded) < 0.1


def test_the_held_out_loss_is_transformers_on_rows_never_trained_on(one, two, qwen3):
    export(workspace := two["held-out"])
    _, held_out = TokenStore(workspace.prepared).split(parse_settings(CASES["held-out"]))
    rows, tokenizer = (
        [ROWS[index] for index in held_out.indexes],
        AutoTokenizer.from_pretrained(qwen3),
    )
    with torch.no_grad():
        expected = [
            plain_loss(AutoModelForCausalLM.from_pretrained(directory), tokenizer, rows).item()
            for directory in (qwen3, workspace.output / "model")
        ]
    summary = json.loads(workspace.summary.read_text())
    assert [summary["held_out_loss_before"], summary["held_out_loss"]] == pytest.approx(
        expected, abs=1e-5
    )
    assert (summary["examples"], summary["examples_seen"]) == (8, 5 * 8)
    lines = map(json.loads, workspace.metrics.read_text().splitlines())
    assert [line["step"] for line in lines if "held_out_loss" in line] == [4, 8, 10]
    assert read_metrics(workspace.output) == pytest.approx(
        read_metrics(one["held-out"].output), abs=1e-5
    )


def test_the_model_is_ready_to_serve(one):
    workspace = one["lora"]
    (workspace.model / "generation_config.json").write_text('{"eos_token_id": 7}')
    origin = {"repository": "org/base", "revision": "abc"}
    write_record(workspace.model / ".shunter-download.json", origin)
    export(workspace)
    directory = workspace.output / "model"
    assert AutoModelForCausalLM.from_pretrained(directory).generation_config.eos_token_id == [
        257,
        7,
    ]
    assert AutoTokenizer.from_pretrained(directory).chat_template == CHATML
    card = ModelCard.load(directory / "README.md")
    assert (card.data.base_model, "| Steps | 10 |" in card.text) == ("org/base", True)
    assert (
        PeftConfig.from_pretrained(workspace.output / "adapter").base_model_name_or_path
        == "org/base"
    )


def test_a_run_that_cannot_fit_stops_before_it_reads_a_weight(workspace, monkeypatch):
    save_rows(workspace.dataset / "rows.jsonl")
    with pytest.raises(StepError, match="cannot fit"):
        prepare(workspace, parse_settings([]), Topology(memory=2**28))
    (workspace.model / "model.safetensors").unlink()
    monkeypatch.setenv("SHUNTER_TRAINER", json.dumps({"memory": 2**28}))
    with pytest.raises(StepError, match="cannot fit"):
        train(workspace, parse_settings([]), World(0, 1, torch.device("cpu")))


def test_a_node_that_holds_gpus_never_trains_on_its_cpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
        "SHUNTER_GPUS": 8,
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(StepError, match="holds 8 GPU"), joined_world():
        pass
