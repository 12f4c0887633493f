import json
import sys

import pytest
from safetensors.torch import load_file, save_file

from shunter.api.errors import InvalidInput
from shunter.training.objectives import parse_settings
from shunter_steps.core.cache import Cache
from shunter_steps.core.step import StepError
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.prepare.model_check import checked_config
from tests.support.imports import modules_loaded_by
from tests.support.tiny import save_rows, without_weights


@pytest.fixture
def check(workspace, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE", str(workspace.root / "cache"))
    cache = Cache.from_environment(workspace)
    return lambda *entries: checked_config(workspace.model, parse_settings(entries), cache)


def test_with_a_warm_cache_prepare_builds_no_model(workspace, check):
    save_rows(workspace.dataset / "a.jsonl")
    command = [sys.executable, "-m", "shunter_steps.prepare"]
    env = {"SHUNTER_WORKSPACE": workspace.root}
    prepare(workspace, parse_settings([]))
    loaded = modules_loaded_by(*command, "optimizer.lr=0.1", env=env)
    assert "numpy" in loaded
    assert not {"torch", "transformers"} & loaded


def with_other_sizes(model):
    config = json.loads((model / "config.json").read_bytes())
    (model / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))


def with_a_tensor_renamed(model):
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    tensors["model.nrom.weight"] = tensors.pop("model.norm.weight")
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})


def cut_short(model):
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-1])


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (with_other_sizes, "but config.json implies"),
        (with_a_tensor_renamed, "lack model.norm.weight"),
        (cut_short, "cannot be read"),
        (without_weights, "has no model.safetensors"),
    ],
)
def test_a_cached_pass_does_not_cover_a_changed_model(workspace, check, damage, expected):
    check()
    damage(workspace.model)
    with pytest.raises((StepError, InvalidInput), match=expected):
        check()


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("model.apply_lora_to_output=true", "tied to its embeddings"),
        ("parallel.tensor=3", "does not divide"),
    ],
)
def test_a_cached_pass_does_not_cover_other_settings(check, entry, expected):
    check()
    with pytest.raises((StepError, InvalidInput), match=expected):
        check(entry)
