"""DPO, IPO, KTO and GRPO beside TRL's trainers, on the same model and rows."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from shunter_steps.models.generation import TrainerSampler
from shunter_steps.trainer.engine import run_step
from tests.support import rewards
from tests.support.post_training import LABELLED, PAIRS, PROMPTS, SAMPLING, loaded_engine

pytestmark = pytest.mark.filterwarnings("ignore")
OURS = ["global_batch_size=4", "shuffle=false", "optimizer.lr=1e-3", "lr_scheduler.type=constant"]
THEIRS = {
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 4,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "train_sampling_strategy": "sequential",
}


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def ten_steps(workspace, rows, *entries):
    engine, objective = loaded_engine(workspace, rows, *OURS, "max_steps=10", *entries)
    return [run_step(engine, objective, step).line() for step in range(1, 11)]


def assert_same(ours, trainer, names):
    trainer.train()
    for name, theirs in names.items():
        expected = [line[theirs] for line in trainer.state.log_history[:10]]
        assert [line[name] for line in ours] == pytest.approx(expected, abs=1e-4, rel=1e-4), name
    assert ours[-1]["loss"] < 0.9 * ours[0]["loss"]


@pytest.mark.parametrize(
    ("loss", "is_plain"), [("sigmoid", False), ("ipo", False), ("sigmoid", True)]
)
def test_dpos_first_ten_losses(workspace, loss, is_plain):
    rows = [{key: turns[0]["content"] for key, turns in pair.items()} for pair in PAIRS]
    rows = rows if is_plain else PAIRS
    entries = [
        "objective=dpo",
        f"dpo.loss={loss}",
        "dpo.beta=0.2",
        f"dataset.plain_text={is_plain}",
    ]
    config = trl.DPOConfig(workspace.output, max_steps=10, loss_type=[loss], beta=0.2, **THEIRS)
    trainer = trl.DPOTrainer(
        str(workspace.model), args=config, train_dataset=Dataset.from_list(rows)
    )
    names = {"loss": "loss", "chosen_reward": "rewards/chosen", "reward_margin": "rewards/margins"}
    assert_same(ten_steps(workspace, rows, *entries), trainer, names)


def test_ktos_first_ten_losses(workspace):
    config = trl.KTOConfig(workspace.output, max_steps=10, undesirable_weight=1.5, **THEIRS)
    dataset = Dataset.from_list(LABELLED)
    trainer = trl.KTOTrainer(str(workspace.model), args=config, train_dataset=dataset)
    rows = dataset.shuffle(seed=config.seed).to_list()  # as TRL does once
    ours = ten_steps(workspace, rows, "objective=kto", "kto.undesirable_weight=1.5")
    assert_same(ours, trainer, {"loss": "loss", "kl": "kl"})
    assert max(line["kl"] for line in ours) > 0.1


@pytest.mark.parametrize(
    ("functions", "options"),
    [
        (["flat_for_some"], {}),
        (["low_tokens", "some_rows"], {"loss": "grpo", "beta": 0.5, "temperature": 0.7}),
        (["some_rows"], {"loss": "dr_grpo", "scale_rewards": "none"}),
        (["low_tokens"], {"num_iterations": 2, "epsilon": 0.02}),
    ],
    ids=str,
)
def test_grpos_gradients_on_fixed_completions(workspace, monkeypatch, functions, options):
    completions, ours, theirs, sample = [], [], [], TrainerSampler.sample

    def recording(*args):
        # Of several lengths, as a random model hardly ever stops.
        completions.append([[*t[: 2 + t[0] % 4], 257] for t in sample(*args)])
        return completions[-1]

    def gradients(model):
        return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}

    monkeypatch.setattr(TrainerSampler, "sample", recording)
    weights = [2.0, 0.5][: len(functions)]
    entries = [f"grpo.{key}={value}" for key, value in options.items()]
    entries += [f"grpo.rewards={[f'{rewards.__file__}:{name}' for name in functions]}"]
    entries += [f"grpo.reward_weights={weights}", "clip_grad_norm=0", "grpo.check_rewards=false"]
    engine, objective = loaded_engine(
        workspace, PROMPTS, "objective=grpo", *OURS, *SAMPLING, *entries
    )
    engine._optimizer.register_step_pre_hook(lambda *_: ours.append(gradients(engine.model)))
    lines = [run_step(engine, objective, step).line() for step in (1, 2)]

    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return completions.pop(0), None, None

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.append(gradients(model))

    options = {key.replace("loss", "loss_type"): value for key, value in options.items()}
    options |= {"num_generations": 4, "max_completion_length": 6, "shuffle_dataset": False}
    options |= {"max_steps": len(ours), "max_grad_norm": 0, "per_device_train_batch_size": 16}
    config = trl.GRPOConfig(workspace.output, reward_weights=weights, **THEIRS | options)
    functions, dataset = [getattr(rewards, name) for name in functions], Dataset.from_list(PROMPTS)
    (
        trainer := Fixed(str(workspace.model), functions, config, dataset, callbacks=[Recorder()])
    ).train()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert max(each.abs().max() for each in ours[-1].values()) > 0.01
    logged = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert [line["reward"] for line in lines] == pytest.approx(logged)
