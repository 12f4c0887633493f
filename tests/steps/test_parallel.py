"""Data, tensor and pipeline parallelism against one process."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from shunter.training.objectives import parse_settings
from shunter_steps.checkpoint.trained_weights import training_summary
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.store import CorpusStore
from shunter_steps.export.results import write_results
from shunter_steps.models.kernels import use_fp8
from shunter_steps.prepare.__main__ import prepare
from tests.support.commands import ROOT, read_metrics
from tests.support.launching import train_all
from tests.support.tiny import save_model, save_rows, with_random_biases, without_weights

SMALL = {
    "vocab_size": 272,
    "num_hidden_layers": 4,
    "intermediate_size": 64,
    "initializer_range": 0.02,
}
STEPS = ["max_steps=10", "batch_size=1", "optimizer.lr=3e-3", "optimizer.weight_decay=0.1"]
STEPS += ["save_every_n_steps=6", "save_last=false"]
TEXT = [
    *STEPS,
    "pretrain=true",
    "global_batch_size=8",
    "tokenizer.max_seq_len=48",
    "dataset.held_out=5",
]
HELD_OUT = ["dataset.held_out=2", "run_val_every_n_steps=10"]
JOBS = {
    "qwen3-tied": ("qwen3", {"pad_token_id": 32}, TEXT),
    "llama": ("llama", {"tie_word_embeddings": False}, TEXT),
    # Examples of many lengths, on weights that are read, and batches that leave a rank idle.
    "qwen2-chat": (
        "qwen2",
        {},
        [*STEPS, "global_batch_size=5", "enable_activation_checkpointing=true", *HELD_OUT],
    ),
}
# As (processes, tensor, pipeline).
LAYOUTS = [(2, 1, 1), (2, 2, 1), (2, 1, 2), (4, 2, 1), (4, 1, 2), (4, 2, 2), (4, 1, 4)]
ALONE = (1, 1, 1)
# Each layout once, and each job with each kind of parallelism. Acceptance runs the other pairs.
QUICK = {
    "qwen3-tied": [(2, 1, 1), (4, 1, 2), (4, 2, 2)],
    "llama": [(2, 2, 1), (4, 1, 4), (4, 2, 2)],
    "qwen2-chat": [(2, 1, 2), (4, 2, 1)],
}
PAIRS = [(name, layout) for name, layouts in QUICK.items() for layout in layouts]
OTHER_PAIRS = [(name, layout) for name in JOBS for layout in LAYOUTS if layout not in QUICK[name]]
MOVES = [
    ("qwen3-tied", ALONE, (4, 2, 2)),
    ("qwen3-tied", (4, 2, 2), (4, 2, 2)),
    ("qwen3-tied", (4, 1, 2), (4, 2, 1)),
    ("qwen2-chat", (4, 2, 1), (4, 1, 2)),
    ("llama", (2, 2, 1), (4, 1, 1)),
]
EXTRA = {
    "bf16": ("qwen3-tied", (4, 2, 2), ["dtype=bf16"]),
    "synthetic": ("llama", (2, 2, 1), ["dataset=synthetic", "device_tflops=0.001"]),
}
pytestmark = pytest.mark.timeout(1500)  # the first test pays for every layout's run
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    top = tmp_path_factory.mktemp("sources")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHUNTER_CORPUS_STORAGE_URI", f"file://{ROOT}/LICENSE")
        for name, (family, changes, args) in JOBS.items():
            workspace = Workspace(top / name)
            save_model(workspace.model, family, **SMALL | changes)
            if args is TEXT:
                without_weights(workspace.model)
            else:
                with_random_biases(workspace.model)
                save_rows(workspace.dataset / "rows.jsonl")
            prepare(
                workspace,
                parse_settings([*args, *(["dataset.source=text"] if args is TEXT else [])]),
            )
    return top


def launched(sources, top, cases, gpus=False):
    workspaces, work = {}, {}
    for key, (name, (processes, tensor, pipeline), extra) in cases.items():
        workspaces[key] = Workspace(shutil.copytree(sources / name, top / str(len(workspaces))))
        layout = [f"parallel.tensor={tensor}", f"parallel.pipeline={pipeline}"]
        work.setdefault(processes, {})[workspaces[key].root] = [*JOBS[name][2], *layout, *extra]
    for processes, directories in work.items():
        train_all(directories, processes, gpus)
    return workspaces


@pytest.fixture(scope="module")
def runs(sources, tmp_path_factory):
    cases = {pair: (*pair, []) for pair in [*((name, ALONE) for name in JOBS), *PAIRS]}
    return launched(sources, tmp_path_factory.mktemp("runs"), cases | EXTRA)


@pytest.fixture(scope="module")
def other_runs(sources, tmp_path_factory):
    cases = {pair: (*pair, []) for pair in OTHER_PAIRS}
    return launched(sources, tmp_path_factory.mktemp("other-runs"), cases)


@pytest.fixture(scope="module")
def resumed(runs, tmp_path_factory):
    """From the checkpoint of step 6 that each layout left, on another and on the same."""
    top, work, workspaces = tmp_path_factory.mktemp("resumed"), {}, {}
    for name, before, after in MOVES:
        directory = shutil.copytree(runs[name, before].root, top / str(len(workspaces)))
        workspaces[name, before, after] = Workspace(directory)
        work[directory] = [
            *JOBS[name][2],
            f"parallel.tensor={after[1]}",
            f"parallel.pipeline={after[2]}",
        ]
    train_all(work, 4)
    return workspaces


@pytest.mark.parametrize(("name", "before", "after"), MOVES, ids=str)
def test_a_checkpoint_resumes_on_any_layout(runs, resumed, name, before, after):
    ours, unbroken = resumed[name, before, after].output, runs[name, before].output
    for key in ("loss", "grad_norm"):
        expected = pytest.approx(read_metrics(unbroken, key), abs=1e-5 * (before != after), rel=0)
        assert read_metrics(ours, key) == expected
    kept, again = (read_metrics(directory, "seconds") for directory in (unbroken, ours))
    assert (again[:6] == kept[:6], again[6:] == kept[6:]) == (True, False)


def exported(workspace):
    write_results(workspace)
    model, faults = AutoModelForCausalLM.from_pretrained(
        workspace.output / "model", output_loading_info=True
    )
    assert not any(faults.values())
    return model, json.loads(workspace.summary.read_text())


@pytest.mark.parametrize(
    ("name", "layout"),
    [*PAIRS, *(pytest.param(*pair, marks=pytest.mark.acceptance) for pair in OTHER_PAIRS)],
    ids=str,
)
def test_any_layout_equals_one_process(request, runs, name, layout):
    ours = runs.get((name, layout)) or request.getfixturevalue("other_runs")[name, layout]
    alone = runs[name, ALONE]
    for key in ("loss", "grad_norm"):
        assert len(expected := read_metrics(alone.output, key)) == 10
        assert read_metrics(ours.output, key) == pytest.approx(expected, abs=1e-5, rel=0)
    (model, summary), (reference, its_summary) = exported(ours), exported(alone)
    with torch.no_grad():
        tokens = torch.arange(40, 80)[None]
        torch.testing.assert_close(
            model(tokens).logits, reference(tokens).logits, atol=1e-4, rtol=0
        )
    assert summary.get("held_out_loss") == pytest.approx(its_summary.get("held_out_loss"), abs=1e-5)
    assert summary["parameters"] == reference.num_parameters()
    if evaluation := its_summary.get("evaluation"):
        assert summary["evaluation"]["tuned"] == pytest.approx(evaluation["tuned"], abs=1e-5)
        assert summary["evaluation"]["answers"] == evaluation["answers"]


@pytest.mark.parametrize("name", ["qwen3-tied", "llama"])
def test_the_loss_starts_at_chance_and_is_transformers_cross_entropy(runs, name):
    workspace = runs[name, (4, 2, 2)]
    assert read_metrics(workspace.output)[0] == pytest.approx(math.log(272), abs=0.1)
    (model, summary), store = exported(workspace), CorpusStore(workspace.prepared, 48)
    tokens = torch.tensor([store[len(store) - back].tokens.tolist() for back in range(1, 6)])
    assert summary["held_out_loss"] == pytest.approx(
        model(tokens, labels=tokens).loss.item(), abs=1e-5
    )
    assert summary["held_out_loss"] < summary["held_out_loss_before"] - 0.5


@pytest.mark.parametrize(
    "layout",
    [(2, 1, 1), *(pytest.param(n, marks=pytest.mark.acceptance) for n in LAYOUTS[1:])],
    ids=str,
)
def test_compiled_and_recomputed_layers_give_the_same_losses(sources, runs, tmp_path, layout):
    traced = ["compile=true", "enable_activation_checkpointing=true"]
    (ours,) = launched(sources, tmp_path, {"traced": ("qwen3-tied", layout, traced)}).values()
    expected = read_metrics(runs["qwen3-tied", ALONE].output)
    assert read_metrics(ours.output) == pytest.approx(expected, abs=1e-5)
    summary = training_summary(ours.trained)
    assert summary["recomputed_layers"] == 4
    assert 1 <= summary["compiled_graphs"] <= 3


def test_bf16_in_parts_follows_fp32(runs):
    expected = read_metrics(runs["qwen3-tied", ALONE].output)
    assert read_metrics(runs["bf16"].output) == pytest.approx(expected, abs=0.05)


def test_a_benchmark_is_labelled_and_gives_its_figures(runs):
    write_results(workspace := runs["synthetic"])
    summary = json.loads(workspace.summary.read_text())
    assert (summary["synthetic"], set(read_metrics(workspace.output, "synthetic"))) == (
        True,
        {True},
    )
    assert not (workspace.output / "model").exists()
    seconds = read_metrics(workspace.output, "seconds")[2:]
    assert summary["tokens_per_second"] == pytest.approx(8 * 8 * 48 / sum(seconds), abs=0.1)
    assert summary["tokens_per_second_per_device"] == pytest.approx(
        summary["tokens_per_second"] / 2, abs=0.1
    )
    assert (
        min(seconds)
        <= summary["step_seconds"]["p50"]
        <= summary["step_seconds"]["p99"]
        <= max(seconds)
    )
    weights = 4 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 64) + 272 * 32
    operations = 6 * weights + 12 * 4 * 32 * 48
    assert summary["mfu"] == pytest.approx(operations * 8 * 8 * 48 / sum(seconds) / 2 / 1e9)


def test_fp8_gradients_point_where_the_exact_ones_do(sources):
    tokens, gradients = torch.arange(40, 77)[None], []
    for convert in (lambda model: None, use_fp8):
        convert(model := AutoModelForCausalLM.from_pretrained(sources / "qwen2-chat/model"))
        model(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.model.layers.parameters()]))
    assert 0.001 < (gradients[1] - gradients[0]).norm() / gradients[0].norm() < 0.2


@needs_gpu
def test_compiled_bf16_and_fp8_on_gpus(sources, tmp_path):
    count = min(2, torch.cuda.device_count())
    dtypes = ["bf16", *(["fp8"] if torch.cuda.get_device_capability() >= (8, 9) else [])]
    cases = {"exact": ("llama", ALONE, ["dtype=fp32"])} | {
        (dtype, layout): ("llama", layout, [f"dtype={dtype}", "compile=true"])
        for dtype in dtypes
        for layout in {
            (count, 1, 1),
            (count, 1, count),
            (count, count if dtype == "bf16" else 1, 1),
        }
    }
    on_gpus = launched(sources, tmp_path, cases, gpus=True)
    expected = read_metrics(on_gpus.pop("exact").output)
    for workspace in on_gpus.values():
        assert read_metrics(workspace.output) == pytest.approx(expected, abs=0.2)
