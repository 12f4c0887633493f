"""model/ keeps the base model's dtype, unless that would round the training away."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from shunter.training.objectives import parse_settings
from shunter_steps.export.results import write_results
from shunter_steps.models.build import load_model
from shunter_steps.models.rounding import kept_share, round_stochastically
from shunter_steps.models.world import World
from shunter_steps.storage.model_source import download_model
from tests.support.exports import trained_and_exported
from tests.support.tiny import with_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
LARGE, SMALL = "optimizer.lr=1e-2", "optimizer.lr=1e-5"
LORA = "model.lora_rank=4"


def store_in(dtype, workspace):
    with_tensors(
        workspace.model, lambda t: t.update({n: t[n].to(getattr(torch, dtype)) for n in t})
    )


def exported_dtype(workspace):
    [dtype] = {t.dtype for t in load_file(workspace.output / "model/model.safetensors").values()}
    name = str(dtype).removeprefix("torch.")
    assert json.loads((workspace.output / "model/config.json").read_bytes())["dtype"] == name
    assert json.loads(workspace.summary.read_bytes())["export"]["dtype"] == name
    return name


@pytest.mark.parametrize(
    ("base", "entries", "expected", "is_stochastic"),
    [
        ("bfloat16", [LARGE], "bfloat16", False),
        ("float16", [LORA, LARGE], "float16", False),
        ("bfloat16", [SMALL], "float32", False),
        ("bfloat16", [LORA, SMALL], "float32", False),
        ("bfloat16", [LARGE, "dtype=fp32"], "float32", False),
        ("float32", [LORA, SMALL, "export.dtype=bf16"], "bfloat16", False),
        ("bfloat16", [LORA, SMALL, "export.dtype=bf16"], "bfloat16", True),
    ],
)
def test_the_dtype(workspace, base, entries, expected, is_stochastic):
    store_in(base, workspace)
    trained_and_exported(workspace, "max_steps=1", *entries)
    assert exported_dtype(workspace) == expected
    assert ("rounding" in json.loads(workspace.summary.read_bytes())["export"]) == is_stochastic


def share_in(found, exact, base):
    """How much of the change from `base` to `exact` is in `found`."""
    pairs = [(found[n].float() - base[n], exact[n] - base[n]) for n in base if "_proj" in n]
    return float(sum((a * b).sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs))


def test_a_volume_without_room_for_fp32_loses_no_training(workspace, monkeypatch):
    store_in("bfloat16", workspace)
    trained_and_exported(workspace, "max_steps=1", LORA, "optimizer.lr=2e-4")
    assert exported_dtype(workspace) == "float32"
    base, exact = (
        load_file(d / "model.safetensors") for d in (workspace.model, workspace.output / "model")
    )
    workspace.summary.unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=70_000))
    write_results(workspace)
    assert exported_dtype(workspace) == "bfloat16"
    assert share_in({name: t.bfloat16() for name, t in exact.items()}, exact, base) < 0.6
    found = load_file(workspace.output / "model/model.safetensors")
    assert share_in(found, exact, base) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", [[], [LORA]], ids=str)
def test_a_job_in_bf16_starts_from_all_of_an_earlier_jobs_training(workspace, tmp_path, method):
    store_in("bfloat16", workspace)
    download_model(
        f"file://{workspace.model.rename(tmp_path / 'base')}", "model", workspace.model, None
    )
    trained_and_exported(workspace, "max_steps=1", LORA, "optimizer.lr=2e-4")
    download_model(f"file://{workspace.output}", "model", second := tmp_path / "second", None)
    model = load_model(
        second, parse_settings([*method, "dtype=bf16"]), World(0, 1, torch.device("cpu"))
    )
    found = {
        n.replace(".base_layer", ""): p.detach().bfloat16() for n, p in model.named_parameters()
    }
    base, exact = (load_file(d / "model.safetensors") for d in (workspace.model, second))
    assert share_in(found, exact, base) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_unbiased_and_the_same_for_any_shard(dtype):
    gap = torch.finfo(dtype).eps
    exact = torch.full((300, 300), -1 - gap / 4)
    rounded = round_stochastically(exact, dtype, "a")
    assert rounded.unique().tolist() == [-1 - gap, -1]
    assert (rounded < -1).float().mean() == pytest.approx(0.25, abs=0.01)
    assert round_stochastically(exact[17:40], dtype, "a", 17).equal(rounded[17:40])
    held = torch.tensor([0, 1.5, -3, torch.inf])
    assert round_stochastically(held, dtype, "a").tolist() == held.tolist()


def test_the_share_that_rounding_keeps():
    before, gap = torch.ones(2, 2), 2**-7  # to bf16's next value
    update = torch.tensor([[gap, gap / 4], [0, 0]])
    assert kept_share([(before, before + update)], torch.bfloat16) == pytest.approx(16 / 17)
    assert kept_share([(before, before + gap / 4)], torch.bfloat16) == 0
    assert kept_share([(before, before)], torch.bfloat16) == 1
