"""`shunter eval`: its scores against plain transformers', and how it compares answers."""

import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter_steps.evaluate.__main__ import Request, evaluate
from shunter_steps.export.results import write_results
from shunter_steps.rewards.matching import final_number, match_rates
from tests.support.commands import ROOT, cli, run, shunter
from tests.support.tiny import ROWS, plain_loss, save_rows

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": [2]}}\n</tool_call>'
SUMS = [{"instruction": "+" * n, "input": "", "output": f"It is {n}"} for n in (1, 4, 9)]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 2 + 3.\n#### 1,234", 1234),
        ("It costs $18.50.", 18.5),
        ("from 5 to -7", -7),
        ("pages 3-12", 12),
        ("1,2", 2),
        ("about .5", 0.5),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("generated", "well_formed", "right"),
    [
        ('<think>{"name": "x", "arguments": {}}</think>' + CALL, True, True),
        ('{"parameters":{"b":[2],"a":1},"name":"add"}', True, True),
        (CALL.replace("1", '"1"'), True, False),
        (CALL + CALL, True, False),
        (CALL.replace("}}", "}"), False, False),
        ('{"a": ' * 5000, False, False),
        ("It is 3.", False, False),
    ],
    ids=range(7),
)
def test_tool_calls_are_compared_as_json(generated, well_formed, right):
    rates = match_rates([(CALL, generated)])
    assert rates["well_formed_calls"] == well_formed
    assert rates["right_calls"] == right


def test_each_rate_counts_the_answers_that_it_applies_to():
    rates = match_rates([("Yes", " Yes\n"), ("It is 4", "4.0"), ("5", "6"), ("No", "no")])
    assert rates == {"exact_match": 0.25, "final_number_match": 0.5}


def test_a_tuned_model_beats_its_base(job, tiny_model):
    entries = ["max_steps=40", "optimizer.lr=1e-2", "lr_scheduler.type=constant"]
    write_results(workspace := job(*entries, rows=SUMS).run().workspace)
    models, data = [str(tiny_model), str(workspace.output)], str(workspace.dataset / "rows.jsonl")
    base, tuned = evaluate(Request(models, "", data, [], [], None, 20))

    model, tokenizer = (
        kind.from_pretrained(tiny_model) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    with torch.no_grad():
        assert base["loss"] == pytest.approx(plain_loss(model, tokenizer, SUMS).item(), abs=1e-5)
    assert base["answers"] == 3
    assert base["exact_match"] == 0
    assert tuned["token_accuracy"] == tuned["exact_match"] == tuned["final_number_match"] == 1


def test_the_command_repeats_a_runs_report_for_its_model_and_its_adapter(job, tiny_model):
    trained = job(
        "max_steps=2", "model.lora_rank=4", "optimizer.lr=0.1", "dataset.held_out=3"
    ).run()
    write_results(workspace := trained.workspace)
    models = (tiny_model, workspace.output, workspace.output / "adapter")
    options = ("--data", workspace.dataset, "dataset.held_out=3", "--max-tokens=0", "-ojson")
    found = json.loads(shunter("eval", *models, *options, check=True).stdout)["models"]
    for scores, name in zip(found, ("base", "tuned", "tuned"), strict=True):
        expected = trained.summary["evaluation"][name]
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "field"),
    [([], "--data"), (["--data=nowhere.jsonl"], "--data"), (["--data=.", "epoch=1"], "settings")],
)
def test_bad_input_is_refused_before_a_model_is_loaded(tiny_model, arguments, field):
    done = cli("eval", tiny_model, *arguments)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: {field}")


@pytest.mark.acceptance
def test_a_task_goes_to_the_evaluation_harness(tmp_path, tiny_model):
    # The lock lacks the extra, so its packages go beside the environment.
    pip = [sys.executable, "-m", "pip", "install", "-c", ROOT / "constraints.txt", "--no-compile"]
    run(*pip, "--prefix", tmp_path / "extra", "lm-eval>=0.4.13,<0.5", check=True)
    (packages,) = tmp_path.glob("extra/lib/*/site-packages")
    task = {"task": "counting", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": str(save_rows(tmp_path / "rows.jsonl", ROWS))}}
    task |= {"output_type": "multiple_choice", "doc_to_text": "instruction", "doc_to_target": 0}
    task |= {"doc_to_choice": ["1", "one two three"], "metric_list": [{"metric": "acc"}]}
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    env = {"PYTHONPATH": packages, "HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": "1"}
    done = shunter("eval", tiny_model, "--tasks", tmp_path / "task.yaml", env=env, check=True)
    assert done.stdout.split()[-3:] == ["counting:", "acc", "1.0000"]  # the shorter is likelier
