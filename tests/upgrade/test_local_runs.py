"""An earlier release's local runs, through today's command line."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shunter.backends.local.backend import LocalBackend
from tests.support.commands import cli, eventually, read_metrics
from tests.support.releases import same_curve, volume_of

FINISHED = ["lora", "full", "qlora", "pretrain"]


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(p.relative_to(directory)): p.read_bytes() for p in files if p.name[0] != "."}


def test_every_run_is_listed_with_its_status_history_and_log(release, top):
    jobs = json.loads(cli("list", "-o", "json", check=True).stdout)["items"]
    assert [job["metadata"]["name"] for job in jobs] == [*FINISHED, "suspended"]
    for job in jobs[:-1]:
        state = top / "home/runs" / job["metadata"]["name"] / "state.json"
        assert json.loads(state.read_bytes())["status"].items() <= job["status"].items()

    backend = LocalBackend()
    for name in FINISHED:
        curve = backend.history(backend.get(name)).series["loss"].points
        assert [loss for _, loss in curve] == pytest.approx(release.run(name)["loss"], abs=1e-3)
    assert "Complete" in cli("status", "lora", check=True).stdout
    assert "[10/10 steps]" in cli("logs", "lora", check=True).stdout


def test_results_are_fetched_whole_and_replace_the_releases_own_copy(top):
    cli("results", "full", top / "output", "--replace", check=True)
    assert contents(top / "output") == contents(volume_of(top, "full") / "output")


def test_only_a_run_whose_results_were_delivered_goes_without_a_question(top):
    assert cli("delete", "full", input="").returncode == 2
    assert (volume_of(top, "full") / "output/model/model.safetensors").exists()
    cli("delete", "lora", input="", check=True)
    assert "lora" not in [job.name for job in LocalBackend().list()]


def test_a_job_exports_again_over_its_own_export(top):
    weights = top / "export/model/model.safetensors"
    before = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.unlink()
    cli("export", "lora", check=True)
    torch.testing.assert_close(load_file(weights), before)
    assert contents(top / "export/model") == contents(volume_of(top, "lora") / "output/model")


def test_a_suspended_run_goes_on_to_the_same_losses(release, top):
    results = volume_of(top, "suspended") / "output"
    before = read_metrics(results, "tokens_per_second")
    cli("resume", "suspended", check=True)
    ending = eventually(lambda: LocalBackend().get("suspended").status.ending, 300)
    assert ending.type == "Complete"
    assert read_metrics(results, "tokens_per_second")[: len(before)] == before
    losses, expected = read_metrics(results), release.run("suspended")["loss"]
    assert len(losses) == len(expected)
    assert losses[: len(before) + 10] == same_curve(expected[: len(before) + 10])
    assert (results / "model/model.safetensors").exists()


def test_the_cache_is_listed_and_pruned(top):
    entries = list(top.glob("home/cache/*/*/.shunter-entry.json"))
    assert {entry.parent.parent.name for entry in entries} == {"downloads", "tokens"}
    listed = {holding.name for holding in LocalBackend().cache_entries(None)}
    assert listed >= {str(entry.parent.relative_to(top / "home")) for entry in entries}
    cli("cache", "prune", check=True)
    assert not any(entry.parent.exists() for entry in entries)
    assert (volume_of(top, "suspended") / "prepared/tokens.u32").exists()
