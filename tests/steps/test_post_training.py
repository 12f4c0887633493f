"""DPO, KTO and GRPO in the loop: shared prompts, the reference, sampling, layouts and resumes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from shunter.training.objectives import parse_settings
from shunter_steps.checkpoint.trained_weights import training_summary
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.generation import _Draws
from shunter_steps.models.packing import PackedBatch
from shunter_steps.models.sampling import Request
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.trainer.engine import run_step
from tests.support.launching import train_all
from tests.support.post_training import (
    PAIRS,
    PROMPTS,
    ROWS_FOR,
    lines_of,
    loaded_engine,
    settings_for,
)
from tests.support.tiny import save_model, save_rows

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STEPS = ["max_steps=6", "global_batch_size=3", "optimizer.lr=1e-3", "dataset.held_out=2"]
STEPS += ["evaluation.answers=1", "run_val_every_n_steps=6"]
LORA = ["model.lora_rank=4", "optimizer.lr=1e-2"]
CASES = {
    "dpo": ["dpo"],
    "dpo-lora": ["dpo", *LORA],
    "kto": ["kto"],
    "grpo": ["grpo", "grpo.beta=0.1", "grpo.num_iterations=2"],
    "grpo-lora": ["grpo", *LORA, "grpo.beta=0.1"],
}
# As (processes, tensor, pipeline).
LAYOUTS = [(name, (2, 1, 1)) for name in CASES] + [("dpo", (4, 2, 2)), ("grpo", (4, 2, 2))]
LAYOUTS += [("grpo", (4, 1, 2))]
TIMES = ("seconds", "tokens_per_second")


def entries_of(name):
    objective, *others = CASES[name]
    return [
        *settings_for(objective),
        *STEPS,
        "grpo.check_rewards=false" if objective == "grpo" else "seed=0",
        *others,
    ]


def untimed(workspace):
    return [{k: v for k, v in line.items() if k not in TIMES} for line in lines_of(workspace)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    top, workspaces, work = tmp_path_factory.mktemp("runs"), {}, {}
    for name, (objective, *_) in CASES.items():
        save_model((source := Workspace(top / name)).model, vocab_size=260)
        save_rows(source.dataset / "rows.jsonl", ROWS_FOR[objective])
        prepare(source, parse_settings(entries_of(name)))
    for name, layout in [*((name, (1, 1, 1)) for name in CASES), *LAYOUTS]:
        root = shutil.copytree(top / name, top / f"{name}-{len(workspaces)}")
        workspaces[name, layout] = Workspace(root)
        sizes = [f"parallel.tensor={layout[1]}", f"parallel.pipeline={layout[2]}"]
        work.setdefault(layout[0], {})[root] = [*entries_of(name), *sizes]
    for processes, directories in work.items():
        train_all(directories, processes)
    return workspaces


@pytest.mark.xdist_group("post-training")
@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=str)
def test_any_layout_gives_one_processs_metrics_and_report(runs, name, layout):
    alone, spread = runs[name, (1, 1, 1)], runs[name, layout]
    for found, expected in zip(untimed(spread), untimed(alone), strict=True):
        # At the first step, rounding decides which answer has gained more.
        expected |= {
            key: found[key] for key in ["reward_accuracy"] if key in found and found["step"] == 1
        }
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    found, expected = (training_summary(each.trained)["evaluation"] for each in (spread, alone))
    assert found["tuned"].pop("token_accuracy") is expected["tuned"].pop("token_accuracy") is None
    assert found["tuned"] == pytest.approx(expected["tuned"], rel=1e-3, abs=1e-4)
    assert found["answers"] == expected["answers"]


@pytest.mark.parametrize("name", CASES)
def test_a_killed_run_resumes_bit_for_bit_with_its_first_reference(job, name):
    def made():
        return job(*entries_of(name), "save_every_n_steps=2", rows=ROWS_FOR[CASES[name][0]])

    unbroken, resumed = made().run(), made().crash(at=3)
    shutil.rmtree(resumed.workspace.tuning, ignore_errors=True)  # as on another volume
    resumed.crash(at=6).run()
    assert untimed(resumed.workspace) == untimed(unbroken.workspace)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


def test_a_restart_reads_the_kept_reference_unless_it_is_damaged(job, caplog):
    caplog.set_level("INFO")
    run = job(*entries_of("dpo"), "save_every_n_steps=2", rows=PAIRS).crash(at=3).crash(at=5)
    assert caplog.text.count("Computing the reference") == 1
    (file,) = run.workspace.tuning.glob("reference-*/*")
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    report = run.run().summary["evaluation"]
    assert caplog.text.count("Computing the reference") == 2
    assert report["base"]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert report["tuned"]["reward_margin"] > 0


def test_a_pairs_prompt_is_computed_once_and_changes_nothing(workspace):
    engine, objective = loaded_engine(workspace, PAIRS, "objective=dpo")
    batch, plain = objective.batch(1), AutoModelForCausalLM.from_pretrained(workspace.model)
    chosen = PackedBatch.of(batch[::2], engine.world.device).tokens.numel()
    both = PackedBatch.of(batch, engine.world.device).tokens.numel()
    assert both <= chosen + sum(each.is_target.sum() for each in batch[1::2])
    for example, found in zip(batch, engine.logprobs(batch, 0.5), strict=True):
        tokens = torch.tensor(example.tokens.tolist())
        logs = (plain(tokens[None]).logits[0, :-1] / 0.5).log_softmax(1).gather(1, tokens[1:, None])
        assert found == pytest.approx(logs[example.is_target[1:].tolist(), 0].tolist(), abs=1e-4)


def test_a_completion_depends_on_its_own_prompt_and_seed_alone(workspace):
    engine, _ = loaded_engine(workspace, PROMPTS, *entries_of("grpo-lora"))
    prompts, stops = [[5, 6, 7], list(range(40, 60)), [9, 9]], range(0, 259, 7)
    requests = [Request(prompt, (n, m)) for n, prompt in enumerate(prompts) for m in range(4)]
    together = engine.sampler.sample(requests, 12, 1.0, stops)
    assert together == [engine.sampler.sample([each], 12, 1.0, stops)[0] for each in requests]
    assert len(set(map(tuple, together))) == 12
    assert {1, 12} < set(map(len, together))
    assert all(not set(each[:-1]) & set(stops) for each in together)
    in_turns = replace(engine.sampler.workload, settings=parse_settings([]))  # with no room
    assert replace(engine.sampler, workload=in_turns).sample(requests, 12, 1.0, stops) == together


def test_tokens_are_drawn_with_their_probabilities():
    logits, count = torch.tensor([0.5, -1, 2, 0, 1, -3, 1.5]), 8000
    draws = _Draws([Request([], (0, n)) for n in range(100)], temperature=2)
    tokens = torch.cat(
        [draws.tokens(logits.repeat(100, 1), range(100)) for _ in range(count // 100)]
    )
    torch.testing.assert_close(
        tokens.bincount() / count, (logits / 2).softmax(0), atol=0.015, rtol=0
    )


def test_a_step_without_signal_has_no_gradient(workspace):
    rewards = ["grpo.rewards=[regex]", "grpo.regex=^never$"]
    engine, objective = loaded_engine(workspace, PROMPTS, *settings_for("grpo"), *rewards)
    line = run_step(engine, objective, 1).line()
    assert line["grad_norm"] == line["reward"] == line["rewards/regex"] == line["reward_std"] == 0
    assert line["groups_without_signal"] == 1
    assert line["target_tokens"] == 32 * line["completion_length"]


@pytest.mark.parametrize(
    "method",
    [[], ["model.use_dora=true", "model.quantize_base=true", "optimizer.lr=5e-2"]],
    ids=str,
)
def test_grpo_raises_the_held_out_reward_in_bf16(job, method):
    entries = [*settings_for("grpo"), *STEPS, "optimizer.lr=1e-2", "dtype=bf16", "max_steps=16"]
    summary = job(*entries, *method, "grpo.num_generations=8", rows=PROMPTS).run().summary
    base, tuned = (summary["evaluation"][name]["reward"] for name in ("base", "tuned"))
    assert tuned > base + 0.05
    assert summary["held_out_loss"] == -tuned
