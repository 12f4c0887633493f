import json
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter.api.settings import parse_settings
from shunter_steps.architecture import FAMILIES
from shunter_steps.export import weights
from shunter_steps.export.__main__ import export
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.step import StepError
from shunter_steps.token_store import TokenStore
from shunter_steps.train.data_order import DataOrder
from shunter_steps.train.loop import train_steps
from shunter_steps.train.model import load_model
from shunter_steps.train.world import World
from shunter_steps.workspace import Workspace
from tests.support.commands import BIN, read_metrics, run
from tests.support.tiny import ROWS, assert_adapter_matches_model, plain_loss, save_model, save_rows

ALONE = World(0, 1, torch.device("cpu"))
# Eleven rows make batches of 5, 5 and 1, so one rank sometimes has nothing to do.
COMMON = ["max_steps=10", "global_batch_size=5"]
FULL, LORA = ["optimizer.lr=1e-3"], ["model.lora_rank=4", "optimizer.lr=1e-2"]
CASES = {
    "full": FULL,
    "lora": LORA,
    "checkpointed": [*LORA, "enable_activation_checkpointing=true"],
    "dropout": [*LORA, "model.lora_dropout=0.3"],
    "dropout-again": [*LORA, "model.lora_dropout=0.3"],
    "bf16": [*LORA, "dtype=bf16"],
    "bf16-full": [*FULL, "dtype=bf16"],
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def steps_alone(workspace, *entries):
    settings = parse_settings(entries)
    save_rows(workspace.dataset / "rows.jsonl")
    prepare(workspace, settings)
    store = TokenStore(workspace.prepared)
    model = load_model(workspace.model, settings, torch.float32, ALONE)
    return list(train_steps(model, store, DataOrder(len(store), settings), ALONE))


def launch(folder, model, processes, batch_size, gpus=False):
    workspaces = {name: Workspace(folder / name) for name in CASES}
    for workspace in workspaces.values():
        shutil.copytree(model, workspace.model)
        save_rows(workspace.dataset / "rows.jsonl")
        workspace.output.mkdir()
        prepare(workspace, parse_settings([]))
    work = {
        str(folder / name): [*COMMON, f"batch_size={batch_size}", *CASES[name]] for name in CASES
    }
    torchrun = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    env = {"OMP_NUM_THREADS": 1} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    run(
        *torchrun, Path(__file__).with_name("launch_many.py"), json.dumps(work), env=env, check=True
    )
    return workspaces


@pytest.fixture(scope="module")
def one(tmp_path_factory, tiny_model):
    return launch(tmp_path_factory.mktemp("one"), tiny_model, processes=1, batch_size=5)


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny_model):
    return launch(tmp_path_factory.mktemp("two"), tiny_model, processes=2, batch_size=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_steps_equal_plain_transformers_on_padded_batches(workspace, family):
    window = {"sliding_window": 16} if family == "mistral" else {}
    save_model(workspace.model, family, tie_word_embeddings=family != "qwen3", **window)
    entries = ["max_steps=2", "global_batch_size=5", "batch_size=3", "shuffle=false"]
    ours = steps_alone(workspace, *entries, "optimizer.lr=1e-3", "clip_grad_norm=0.5")

    model = AutoModelForCausalLM.from_pretrained(workspace.model)
    tokenizer = AutoTokenizer.from_pretrained(workspace.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    for step, rows in zip(ours, (ROWS[:5], ROWS[5:10]), strict=True):
        loss = plain_loss(model, tokenizer, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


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


def test_a_loss_that_is_not_finite_stops_the_run(workspace):
    with pytest.raises(StepError, match=r"lower optimizer.lr"):
        steps_alone(workspace, "max_steps=5", "optimizer.lr=1e30")


@pytest.mark.parametrize("key", ["loss", "grad_norm"])
@pytest.mark.parametrize("case", ["full", "lora", "checkpointed"])
def test_two_processes_equal_one(one, two, case, key):
    expected = read_metrics(one[case.replace("checkpointed", "lora")].output, key)
    assert len(expected) == 10
    assert read_metrics(two[case].output, key) == pytest.approx(expected, abs=1e-5, rel=1e-5)


def test_the_same_layout_repeats_bit_for_bit_even_with_dropout(two):
    losses = read_metrics(two["dropout"].output)
    assert read_metrics(two["dropout-again"].output) == losses != read_metrics(two["lora"].output)


@pytest.mark.parametrize(("case", "exact"), [("bf16", "lora"), ("bf16-full", "full")])
def test_bf16_follows_fp32_and_is_exported_as_bf16(one, two, case, exact):
    for world in (one, two):
        assert read_metrics(world[case].output) == pytest.approx(
            read_metrics(one[exact].output), abs=0.1
        )
    export(two[case])
    assert AutoModelForCausalLM.from_pretrained(two[case].output / "model").dtype == torch.bfloat16


@needs_gpu
def test_cuda_follows_the_cpu(one, tmp_path, tiny_model):
    on_gpus = launch(tmp_path, tiny_model, min(2, torch.cuda.device_count()), 2, gpus=True)
    for case in ("full", "lora", "checkpointed"):
        assert read_metrics(on_gpus[case].output) == pytest.approx(
            read_metrics(one[case].output), abs=0.1
        )


def test_the_adapter_on_the_base_equals_the_merged_model(two, tiny_model):
    export(two["lora"])
    assert_adapter_matches_model(tiny_model, two["lora"].output)
    events = EventAccumulator(str(two["lora"].output / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(read_metrics(two["lora"].output))


def test_the_exported_shards_are_the_trained_model(two, tiny_model, monkeypatch):
    monkeypatch.setattr(weights, "ELEMENTS_PER_FILE", 9000)
    workspace = two["full"]
    export(workspace)
    assert len(list(workspace.output.glob("model/*.safetensors"))) > 1
    assert not (workspace.output / "adapter").exists()

    settings = parse_settings([*COMMON, *FULL])
    trained, store = (
        load_model(tiny_model, settings, torch.float32, ALONE),
        TokenStore(workspace.prepared),
    )
    list(train_steps(trained, store, DataOrder(len(store), settings), ALONE))
    exported = AutoModelForCausalLM.from_pretrained(workspace.output / "model")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), atol=1e-4, rtol=0)


def test_a_node_that_holds_gpus_never_trains_on_its_cpu(tmp_path):
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    env = ranks | {"SHUNTER_GPUS": 8, "CUDA_VISIBLE_DEVICES": "", "SHUNTER_WORKSPACE": tmp_path}
    assert "holds 8 GPU(s)" in run(BIN / "python", "-m", "shunter_steps.train", env=env).stdout
