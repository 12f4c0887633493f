"""Expert and context parallelism, and the newer families under FSDP, against one process."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shunter.training.objectives import parse_settings
from shunter_steps.checkpoint.trained_weights import training_summary
from shunter_steps.core.workspace import Workspace
from shunter_steps.export.results import write_results
from shunter_steps.prepare.__main__ import prepare
from tests.support.commands import ROOT
from tests.support.launching import train_all
from tests.support.post_training import ROWS_FOR, lines_of, settings_for
from tests.support.tiny import ROWS, save_model, save_rows, with_random_biases, without_weights

STEPS = ["max_steps=10", "optimizer.lr=1e-3", "optimizer.weight_decay=0.1", "dataset.held_out=2"]
STEPS += ["run_val_every_n_steps=10", "save_every_n_steps=6", "save_last=false"]
# Three examples leave one of four ranks idle.
CHAT = [*STEPS, "global_batch_size=3", "evaluation.answers=1"]
TEXT = [*STEPS, "pretrain=true", "global_batch_size=4", "tokenizer.max_seq_len=37"]
BALANCED, RECOMPUTED = "model.router_aux_loss_coef=0.1", "enable_activation_checkpointing=true"
JOBS = {
    "qwen3_moe": ("qwen3_moe", [*CHAT, BALANCED, "batch_size=1", RECOMPUTED]),
    "qwen3_moe-new": ("qwen3_moe", [*TEXT, BALANCED]),
    "mixtral-new": ("mixtral", [*TEXT, BALANCED, "batch_size=1", RECOMPUTED]),
    "gpt_oss": ("gpt_oss", [*CHAT, BALANCED]),
    "gpt_oss-qlora": ("gpt_oss", [*CHAT, "model.quantize_base=true"]),
    "gemma3": ("gemma3_text", CHAT),
    "qwen3_5": ("qwen3_5_text", [*CHAT, RECOMPUTED]),
    "qwen3_5_moe": ("qwen3_5_moe_text", [*CHAT, BALANCED, RECOMPUTED]),
    "qwen3_5_moe-grpo": ("qwen3_5_moe_text", [*CHAT, *settings_for("grpo"), "model.lora_rank=4"]),
    "mixtral-dpo": ("mixtral", [*CHAT, *settings_for("dpo")]),
    "llama": ("llama", [*CHAT, RECOMPUTED]),
    "llama-dpo": ("llama", [*CHAT, *settings_for("dpo"), "model.lora_rank=4"]),
    "qwen3-new": ("qwen3", TEXT),
    "qwen3-grpo": ("qwen3", [*CHAT, *settings_for("grpo")]),
}
# A layout is the number of processes, and the sizes of the `parallel.*` settings.
EXPERTS = ["2", "4", "2 expert=2", "4 expert=2", "4 expert=4"]
CONTEXT = ["2 context=2", "4 context=2", "4 context=4"]
LAYOUTS = {
    **dict.fromkeys(("gemma3", "qwen3_5"), ("2", "4")),
    **dict.fromkeys(("gpt_oss", "gpt_oss-qlora", "qwen3_5_moe", "qwen3_5_moe-grpo"), EXPERTS),
    **dict.fromkeys(
        ("qwen3_moe", "qwen3_moe-new", "mixtral-new", "mixtral-dpo"),
        (*EXPERTS, "2 pipeline=2", "4 expert=2 pipeline=2"),
    ),
    "llama-dpo": CONTEXT,
    **dict.fromkeys(
        ("llama", "qwen3-new", "qwen3-grpo"),
        (*CONTEXT, "4 context=2 tensor=2", "4 context=2 pipeline=2"),
    ),
}
QUICK = [
    *(("qwen3_moe", "4 expert=2"), ("mixtral-new", "4 expert=2 pipeline=2"), ("gemma3", "2")),
    *(("gpt_oss-qlora", "2 expert=2"), ("qwen3_5_moe-grpo", "2 expert=2")),
    *(("llama", "4 context=4"), ("llama-dpo", "2 context=2")),
]
OTHERS = [(job, own) for job in JOBS for own in LAYOUTS[job] if (job, own) not in QUICK]
MOVES = {("qwen3_moe", "4 expert=2"): "2", ("llama", "4 context=4"): "2 pipeline=2"}
TIMES = ("seconds", "tokens_per_second")
pytestmark = [pytest.mark.timeout(2400), pytest.mark.xdist_group("experts-and-context")]


def entries_of(job, layout):
    checks = ["grpo.check_rewards=false"] * ("grpo" in job)
    return [*JOBS[job][1], *checks, *(f"parallel.{size}" for size in layout.split()[1:])]


def prepared(workspace, job):
    save_model(workspace.model, JOBS[job][0], vocab_size=260)
    settings = parse_settings(entries_of(job, "1"))
    if settings.reads_corpus:
        without_weights(workspace.model)
        settings = parse_settings([*entries_of(job, "1"), "dataset.source=text"])
    else:
        with_random_biases(workspace.model)
        save_rows(workspace.dataset / "rows.jsonl", ROWS_FOR.get(settings.objective, ROWS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHUNTER_CORPUS_STORAGE_URI", f"file://{ROOT}/LICENSE")
        prepare(workspace, settings)
    return workspace


def launched(top, cases):
    """Each case has the workspace that it starts from, its job and its layout."""
    workspaces, work = {}, {}
    for key, (source, job, layout) in cases.items():
        workspaces[key] = Workspace(shutil.copytree(source.root, top / str(len(workspaces))))
        work.setdefault(int(layout[0]), {})[workspaces[key].root] = entries_of(job, layout)
    for processes, directories in work.items():
        train_all(directories, processes)
    return workspaces


def beside_one_process(top, pairs):
    sources = {job: prepared(Workspace(top / job), job) for job in dict(pairs)}
    pairs = [*((job, "1") for job in sources), *pairs]
    return launched(top, {(job, layout): (sources[job], job, layout) for job, layout in pairs})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return beside_one_process(tmp_path_factory.mktemp("runs"), QUICK)


@pytest.fixture(scope="module")
def other_runs(tmp_path_factory):
    return beside_one_process(tmp_path_factory.mktemp("other-runs"), OTHERS)


def assert_same_metrics(ours, theirs, tolerance):
    assert len(lines_of(ours)) == 10
    for found, expected in zip(lines_of(ours), lines_of(theirs), strict=True):
        # At the first step, rounding decides which answer has gained more.
        ignored = (*TIMES, "reward_accuracy") if found["step"] == 1 else TIMES
        expected |= {key: found[key] for key in ignored if key in found}
        # Linear attention's recurrence takes the norm's rounding to 2e-5.
        assert found.pop("grad_norm") == pytest.approx(
            expected.pop("grad_norm"), rel=10 * tolerance
        )
        assert found == pytest.approx(expected, abs=tolerance, rel=tolerance)


def exported_logits(workspace):
    write_results(workspace)
    model, faults = AutoModelForCausalLM.from_pretrained(
        workspace.output / "model", output_loading_info=True
    )
    assert not any(faults.values())
    return model(torch.arange(40, 80)[None]).logits


@pytest.mark.parametrize(
    ("job", "layout"), [*QUICK, *(pytest.param(*c, marks=pytest.mark.acceptance) for c in OTHERS)]
)
def test_any_layout_equals_one_process(request, job, layout):
    runs = request.getfixturevalue("runs" if (job, layout) in QUICK else "other_runs")
    ours, alone = runs[job, layout], runs[job, "1"]
    predicts_tokens = parse_settings(JOBS[job][1]).predicts_tokens
    assert_same_metrics(ours, alone, 1e-5 if predicts_tokens else 1e-3)
    torch.testing.assert_close(exported_logits(ours), exported_logits(alone), atol=5e-3, rtol=0)
    found, expected = (training_summary(each.trained)["evaluation"] for each in (ours, alone))
    assert found["answers"] == expected["answers"]


def test_a_checkpoint_resumes_under_another_layout_or_bit_for_bit_under_its_own(runs, tmp_path):
    moves = [*MOVES.items(), (pair := QUICK[0], pair[1])]
    resumed = launched(tmp_path, {(p, after): (runs[p], p[0], after) for p, after in moves})
    for (pair, after), workspace in resumed.items():
        assert_same_metrics(workspace, runs[pair], 1e-5 * (after != pair[1]))
        kept, again = ([n["seconds"] for n in lines_of(each)] for each in (runs[pair], workspace))
        assert (again[:6] == kept[:6], again[6:] == kept[6:]) == (True, False)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_balancing_evens_the_load_of_a_new_model_which_has_the_published_names(tmp_path, family):
    source, loads = prepared(Workspace(tmp_path / "source"), f"{family}-new"), {}
    for weight in (0, 1):
        loads[Workspace(shutil.copytree(source.root, tmp_path / str(weight)))] = [
            *(*TEXT, "max_steps=20", "optimizer.lr=5e-3", f"model.router_aux_loss_coef={weight}")
        ]
    train_all({workspace.root: entries for workspace, entries in loads.items()}, 1)
    free, balanced = (lines_of(workspace)[-1] for workspace in loads)
    assert balanced["expert_load"] == max(balanced[f"expert_load/{n}"] for n in (0, 1))
    assert balanced["expert_load"] < free["expert_load"]
    assert 1.9 < balanced["router_loss"] < free["router_loss"]  # 2 if even, at two experts a token

    write_results(workspace := Workspace(tmp_path / "1"))
    published = save_model(tmp_path / "published", family)
    names = [
        load_file(d / "model.safetensors").keys() for d in (workspace.output / "model", published)
    ]
    assert names[0] == names[1]
