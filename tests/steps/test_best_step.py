"""Held-out data: the best checkpoint, stopping early, and the report beside the base model."""

import json
import random
import shutil
from collections import namedtuple
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter.api.errors import InvalidInput
from shunter.training.engines import ENGINES
from shunter.training.objectives import parse_settings
from shunter_steps.checkpoint.manager import CheckpointManager
from shunter_steps.checkpoint.mirror import open_remote, send_latest, uploaded_checkpoints
from shunter_steps.core.fence import AttemptDirectory
from shunter_steps.core.step import StepError
from shunter_steps.data.store import TokenStore, answers_of
from shunter_steps.export.checkpoint import results_of_step
from shunter_steps.export.results import remove_answers, write_results
from shunter_steps.models.build import load_model
from shunter_steps.models.generation import generate
from shunter_steps.models.world import World
from tests.support.tiny import save_model

# The answers are noise. Three are learnt by heart, so the loss on the others falls and then rises.
NOISE = ["".join(random.Random(n).choices("abcdefgh", k=12)) for n in range(7)]
ROWS = [{"instruction": f"Say {n}.", "input": "", "output": text} for n, text in enumerate(NOISE)]
OVERFIT = ["max_steps=14", "global_batch_size=3", "optimizer.lr=3e-2", "lr_scheduler.type=constant"]
OVERFIT += ["dataset.held_out=4", "run_val_every_n_steps=1", "keep_last_n_checkpoints=1"]
LORA = ["model.lora_rank=16", "optimizer.lr=5e-2"]
QUICK = [*OVERFIT, "evaluation.answers=0"]
CPU = World(0, 1, torch.device("cpu"))


@pytest.fixture
def job(job):
    return partial(job, rows=ROWS)


def held_out_losses(run):
    lines = map(json.loads, run.workspace.metrics.read_text().splitlines())
    return {line["step"]: line["held_out_loss"] for line in lines}


def best_step(run):
    losses = held_out_losses(run)
    step = min(losses, key=losses.get)
    assert 1 < step < max(losses) - 1, losses
    return step


def scores(directory, run):
    """transformers' loss and token accuracy on the run's held-out examples."""
    model, losses, hits = AutoModelForCausalLM.from_pretrained(directory), [], []
    for example in TokenStore(run.workspace.prepared).split(parse_settings(run.entries))[1]:
        tokens, is_target = torch.tensor(example.tokens.tolist()), example.is_target[1:].tolist()
        logits, labels = model(tokens[None]).logits[0, :-1][is_target], tokens[1:][is_target]
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
        hits += (logits.argmax(1) == labels).tolist()
    found = {"loss": sum(losses) / len(losses), "token_accuracy": sum(hits) / len(hits)}
    return pytest.approx(found, abs=1e-4)


@pytest.mark.parametrize("method", [[], LORA], ids=str)
def test_keep_best_delivers_the_best_step_with_a_true_report(job, method):
    run = job(*OVERFIT, *method, "keep_best=true", "save_every_n_steps=4").run()
    write_results(run.workspace)
    report, delivered = run.summary["evaluation"], run.workspace.output / "model"

    assert report["step"] == run.summary["best_step"] == best_step(run)
    assert run.summary["held_out_loss"] == pytest.approx(held_out_losses(run)[best_step(run)])
    assert report["base"] == scores(run.workspace.model, run)
    assert report["tuned"] == scores(delivered, run)
    assert len(report["answers"]) == 3
    tokenizer = AutoTokenizer.from_pretrained(delivered)
    held_out = TokenStore(run.workspace.prepared).split(parse_settings(run.entries))[1]
    (prompt, _), answer = next(answers_of(held_out[0])), report["answers"][0]
    assert {"instruction": answer["prompt"], "input": "", "output": answer["expected"]} in ROWS
    for name, directory in (("base", run.workspace.model), ("tuned", delivered)):
        model = AutoModelForCausalLM.from_pretrained(directory)
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=48)[0, len(prompt) :]
        assert (
            answer[name].rstrip("…") == tokenizer.decode(tokens, skip_special_tokens=True).strip()
        )
    card = (delivered / "README.md").read_text()
    assert f"| Loss | {report['base']['loss']:.4f} | {report['tuned']['loss']:.4f} |" in card
    assert f'    Prompt:   "{answer["prompt"]}"' in card

    remove_answers(run.workspace)
    published = (path for path in run.workspace.output.rglob("*") if path.is_file())
    assert not any(answer["prompt"].encode() in path.read_bytes() for path in published)


def test_the_best_checkpoint_is_kept_and_any_kept_step_can_be_exported(job, monkeypatch):
    run = job(*QUICK, "save_every_n_steps=1").run()
    best = best_step(run)
    assert run.checkpoints == [14, best]
    assert run.summary["evaluation"]["step"] == 14

    root = run.workspace.checkpoints
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(1, 0))
        assert not CheckpointManager(root, AttemptDirectory(root, 0)).make_room(1)
    assert run.checkpoints == [14, best]

    settings = parse_settings(run.entries)
    for wanted, step in (("best", best), (str(best), best), ("14", 14)):
        with results_of_step(run.workspace, wanted, settings) as results:
            loss = held_out_losses(run)[step]
            assert scores(results.output / "model", run).expected["loss"] == pytest.approx(
                loss, 1e-4
            )
            assert json.loads(results.summary.read_bytes())["steps"] == step
    assert json.loads(run.workspace.summary.read_bytes())["steps"] == 14
    with (
        pytest.raises(StepError, match=f"{best}, 14"),
        results_of_step(run.workspace, "13", settings),
    ):
        pass


def test_a_failed_lora_job_can_export_its_best_step(job):
    run = job(*QUICK, *LORA, "save_every_n_steps=1").crash(at=13)
    with results_of_step(run.workspace, "best", parse_settings(run.entries)) as results:
        lowest = held_out_losses(run)[json.loads(results.summary.read_bytes())["steps"]]
        assert scores(results.output / "model", run).expected["loss"] == pytest.approx(lowest, 1e-4)
        assert (results.output / "adapter/adapter_config.json").exists()


@pytest.mark.parametrize("crashes", [False, True])
def test_a_run_stops_when_its_patience_ends(job, crashes):
    entries = [*QUICK, "early_stopping_patience=2", "save_every_n_steps=1"]
    losses = list(held_out_losses(job(*QUICK).run()).values())
    last = next(n for n in range(3, 14) if min(losses[n - 2 : n]) >= min(losses[: n - 2]))
    run = job(*entries)
    (run.crash(at=last) if crashes else run).run()
    assert list(held_out_losses(run).values()) == losses[:last]
    assert (run.summary["steps"], run.summary["planned_steps"]) == (last, 14)
    assert run.run().summary["steps"] == last  # from the checkpoint of that very step


def test_the_best_step_survives_the_loss_of_the_volume(job, address, monkeypatch):
    entries = [*QUICK, "keep_best=true", "save_every_n_steps=1"]
    expected = job(*entries).run()
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", address)
    lost = job(*entries)
    for step in (13, 14):  # the first round has passed over the best, and the second prunes
        assert send_latest(lost.crash(at=step).workspace)
    monkeypatch.setenv("SHUNTER_RESUME_FROM", address)
    run = job(*entries)
    assert run.checkpoints == [13, best_step(expected)]
    torch.testing.assert_close(run.run().weights, expected.weights, rtol=0, atol=0)


def test_a_damaged_best_checkpoint_is_not_delivered(job):
    run = job(*QUICK, "keep_best=true", "save_every_n_steps=1").crash(at=14)
    (file,) = (run.workspace.checkpoints / f"step-{run.checkpoints[-1]:09}").glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert run.run().summary["evaluation"]["step"] > best_step(run)


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_generation_in_a_batch_is_transformers_one_by_one(tmp_path, family):
    directory = save_model(
        tmp_path, family, **({"sliding_window": 6} if family == "mistral" else {})
    )
    prompts = [list(range(40, 49)), [7, 9], list(range(90, 95))]
    theirs = AutoModelForCausalLM.from_pretrained(directory)
    outputs = (theirs.generate(torch.tensor([p]), max_new_tokens=12)[0, len(p) :] for p in prompts)
    expected = [output.tolist() for output in outputs]
    ours = load_model(directory, parse_settings([]), CPU).eval()
    assert generate(ours, prompts, 12, [257], torch.float32, CPU) == expected
    stop = expected[1][3]
    cut = [each[: each.index(stop) + 1] if stop in each else each for each in expected]
    assert generate(ours, prompts, 12, [stop, 257], torch.float32, CPU) == cut


@pytest.mark.parametrize("entry", ["keep_best=true", "early_stopping_patience=2"])
def test_what_cannot_follow_these_settings_refuses_them(entry):
    with pytest.raises(InvalidInput, match=r"dataset\.held_out"):
        parse_settings([entry])
    settings = parse_settings([entry, "pretrain=true", "max_steps=1", "dataset.held_out=2"])
    for name in ("megatron", "trainium"):
        with pytest.raises(InvalidInput, match=entry.partition("=")[0]):
            ENGINES[name].validate(settings, None)


def test_a_run_shortened_to_an_unevaluated_step_compares_that_step_too(job):
    entries = ["optimizer.lr=1e-3", "run_val_every_n_steps=2", "save_every_n_steps=1"]
    run = job(*QUICK, *entries, "keep_best=true").crash(at=4)
    assert run.checkpoints == [3, 2]
    summary = run.run("max_steps=3").summary
    assert summary["evaluation"]["step"] == summary["best_step"] == 3


def test_new_bests_push_out_no_scheduled_checkpoint(job, address, monkeypatch):
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", address)
    entries = ["optimizer.lr=1e-3", "save_every_n_steps=3", "keep_last_n_checkpoints=2"]
    run = job(*QUICK, *entries, "keep_best=true")
    for step in (4, 7, 9):
        assert send_latest(run.crash(at=step).workspace)
    assert run.checkpoints == [8, 6, 3]
    with open_remote(address, "") as remote:
        assert [int(name[5:14]) for name in uploaded_checkpoints(remote.sizes())] == [8, 6, 3]


def test_the_last_weights_can_be_exported_after_the_best_were_delivered(job):
    run = job(*QUICK, "keep_best=true").run()
    assert run.checkpoints == [14, best_step(run)]
    with results_of_step(run.workspace, "14", parse_settings(run.entries)) as results:
        loss = scores(results.output / "model", run).expected["loss"]
    assert loss == pytest.approx(held_out_losses(run)[14], 1e-4)
