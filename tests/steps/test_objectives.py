"""The contract of an Objective. `Focal` shows that a new one needs nothing but its entries."""

import shutil
from typing import ClassVar

import pytest
import torch
from pydantic import Field
from transformers import AutoModelForCausalLM

from shunter.training import objectives as in_the_sdk
from shunter.training.objectives import FineTuningSettings, parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.models.build import load_model
from shunter_steps.models.packing import PackedBatch, Policy
from shunter_steps.models.world import World
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.train.__main__ import train
from shunter_steps.trainer.objectives import OBJECTIVES
from shunter_steps.trainer.objectives.next_token import SupervisedFineTuning
from tests.support.commands import ROOT, read_metrics
from tests.support.engine_contract import check_engine_contract
from tests.support.post_training import ROWS_FOR, settings_for
from tests.support.tiny import ROWS, save_rows

ALONE = World(0, 1, torch.device("cpu"))
STEPS = ["max_steps=6", "global_batch_size=4", "optimizer.lr=3e-3", "dataset.held_out=2"]
each_objective = pytest.mark.parametrize("name", [*OBJECTIVES, "focal"])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class FocalSettings(FineTuningSettings):
    objective: ClassVar[str] = "focal"
    gamma: float = Field(2.0, ge=0, alias="focal.gamma")


class Focal(SupervisedFineTuning):
    def loss(self, policy, examples):
        logprobs = torch.cat(policy.token_logprobs())
        return -((1 - logprobs.exp()) ** self.settings.gamma * logprobs).sum()


@pytest.fixture(autouse=True)
def with_focal_loss(monkeypatch):
    monkeypatch.setitem(in_the_sdk.OBJECTIVES, "focal", FocalSettings)
    monkeypatch.setitem(OBJECTIVES, "focal", Focal)
    monkeypatch.setenv("SHUNTER_CORPUS_STORAGE_URI", f"file://{ROOT}/LICENSE")


def settings_of(name, *entries):
    own = ["dataset.source=text", "tokenizer.max_seq_len=32"] if name == "pretrain" else []
    return parse_settings([*settings_for(name), *STEPS, *own, *entries])


def prepared(workspace, name, *entries):
    save_rows(workspace.dataset / "rows.jsonl", ROWS_FOR.get(name, ROWS))
    settings = settings_of(name, *entries)
    return OBJECTIVES[name](workspace, settings, prepare(workspace, settings).shape)


def losses(workspace, name, *entries):
    shutil.rmtree(workspace.checkpoints, ignore_errors=True)
    train(workspace, settings_of(name, *entries), ALONE)
    return read_metrics(workspace.output)


def test_the_sdk_and_the_steps_know_the_same_objectives():
    assert {kind.objective for kind in in_the_sdk.OBJECTIVES.values()} == {*OBJECTIVES}


@each_objective
def test_a_batch_depends_only_on_the_seed_and_the_step(workspace, name):
    def tokens(objective, step):
        return [example.tokens.tolist() for example in objective.batch(step)]

    first, again = prepared(workspace, name), prepared(workspace, name, "batch_size=1")
    assert [tokens(first, n) for n in (1, 5)] == [tokens(again, n) for n in (5, 1)][::-1]
    assert tokens(first, 1) != tokens(prepared(workspace, name, "seed=1"), 1)


@each_objective
def test_micro_batches_change_the_loss_only_by_rounding(workspace, name):
    prepared(workspace, name)
    whole, norms = losses(workspace, name), read_metrics(workspace.output, "grad_norm")
    assert losses(workspace, name, "batch_size=1") == pytest.approx(whole, rel=1e-4, abs=1e-6)
    assert read_metrics(workspace.output, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert name == "grpo" or whole[-1] < whole[0]


@each_objective
def test_the_loop_keeps_the_engine_contract(workspace, name):
    prepared(workspace, name)
    check_engine_contract(
        "loop", workspace, lambda *more: train(workspace, settings_of(name, *more), ALONE)
    )


def test_a_checkpoint_of_another_objective_is_refused(workspace):
    prepared(workspace, "sft")
    losses(workspace, "sft", "save_every_n_steps=3")
    with pytest.raises(StepError, match="objective was sft"):
        train(workspace, settings_of("focal", "max_steps=9"), ALONE)


def test_token_logprobs_are_transformers_for_each_example_alone(workspace):
    examples = prepared(workspace, "sft").batch(1)
    model = load_model(workspace.model, parse_settings([]), ALONE)
    policy = Policy(model, PackedBatch.of(examples, ALONE.device), torch.float32, ALONE)
    plain = AutoModelForCausalLM.from_pretrained(workspace.model)
    for example, found in zip(examples, policy.token_logprobs(), strict=True):
        tokens = torch.tensor(example.tokens.tolist())
        expected = plain(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
        torch.testing.assert_close(found, expected[example.is_target[1:].tolist(), 0])
    torch.testing.assert_close(policy.cross_entropy(), -torch.cat(policy.token_logprobs()).sum())
