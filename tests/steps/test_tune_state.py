"""Saving and restoring torchao's CPUOffloadOptimizer, with a stand-in for CUDA's streams."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torchao.optim import cpu_offload
from torchtune import training

from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.models.world import World
from shunter_steps.tune.saved_state import RecipeState

WORLD = World(0, 1, torch.device("cpu"))


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    stand_in = SimpleNamespace(
        optim=torch.optim, cuda=MagicMock(), empty_like=lambda like, **_: torch.empty_like(like)
    )
    monkeypatch.setattr(cpu_offload, "torch", stand_in)
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])


def new_recipe(seed, dtype=torch.float32, one_for_each=False):
    """Its matrices go to the host, its biases stay on the device, and one is frozen."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, dtype=dtype) for _ in range(3)))
    model[0].bias.requires_grad_(False).zero_()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[parameter] for parameter in trained] if one_for_each else [model.parameters()]
    optimizers = [cpu_offload.CPUOffloadOptimizer(group, lr=1e-2) for group in groups]
    return SimpleNamespace(
        _model=model,
        _optimizer=None if one_for_each else optimizers[0],
        _optim_ckpt_wrapper=SimpleNamespace(optim_map=dict(enumerate(optimizers))),
    )


def train(recipe, steps=2):
    for _ in range(steps):
        inputs = torch.eye(64, dtype=recipe._model[0].weight.dtype)
        recipe._model(inputs).square().sum().backward()
        for optimizer in recipe._optim_ckpt_wrapper.optim_map.values():
            optimizer.step()
            optimizer.zero_grad()
    return recipe._model.state_dict()


@pytest.mark.parametrize("one_for_each", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_exactly(tmp_path, dtype, one_for_each):
    first, second = (new_recipe(seed, dtype, one_for_each) for seed in (0, 1))
    train(first)
    if finish := RecipeState(first, WORLD).save(tmp_path):
        finish()
    RecipeState(second, WORLD).restore(Checkpoint(tmp_path, {"step": 2, "files": {}}))
    torch.testing.assert_close(train(second), train(first), rtol=0, atol=0)


def test_it_resumes_from_the_recipes_own_state_of_release_0_1_0(tmp_path):
    first, second = new_recipe(0), new_recipe(1)
    state = {training.MODEL_KEY: train(first), training.OPT_KEY: first._optimizer.state_dict()}
    torch.save(state, tmp_path / "state.pt")
    RecipeState(second, WORLD).restore(Checkpoint(tmp_path, {"step": 2, "files": {"state.pt": 1}}))
    torch.testing.assert_close(train(second), train(first), rtol=0, atol=0)
