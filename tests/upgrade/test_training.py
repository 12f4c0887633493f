"""Today's steps give an earlier release's losses, and go on from what it stored."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from shunter.api.names import CORPUS_PREFIX
from shunter.protocol.termination import MIRROR_VARIABLE, RESUME_VARIABLE
from shunter.training.memory import Workload
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.checkpoint.fingerprint import differences, fingerprint_of
from shunter_steps.checkpoint.restore import prepare_recovery
from shunter_steps.core.workspace import Workspace
from shunter_steps.export.results import write_results
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.world import World
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.train.__main__ import train
from tests.support.commands import read_metrics, run
from tests.support.releases import same_curve, volume_of
from tests.support.web import Hub, serving

ALONE = World(0, 1, torch.device("cpu"))
METHODS = ["full", "lora", "qlora", "pretrain"]
# What the runtime `pretrain` sets before a job's own settings.
PRETRAIN = ["pretrain=true", "optimizer.weight_decay=0.1"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def new_job(release, top, tmp_path, monkeypatch):
    def new_job(name, *changes, corpus="inputs/corpus.jsonl"):
        """Trains with that run's inputs and settings, and returns the results' directory."""
        workspace = Workspace(tmp_path / "new")
        shutil.copytree(top / "inputs/model", workspace.model)
        workspace.dataset.mkdir()
        workspace.output.mkdir()
        if name == "pretrain":
            monkeypatch.setenv(f"{CORPUS_PREFIX}STORAGE_URI", f"file://{top / corpus}")
        else:
            shutil.copy(top / "inputs/rows.jsonl", workspace.dataset)
        runtime = PRETRAIN if name == "pretrain" else []
        settings = parse_settings([*runtime, *release.run(name)["args"], *changes])
        prepare_recovery(workspace, prepare(workspace, settings))
        train(workspace, settings, ALONE)
        return workspace.output

    return new_job


def assert_went_on(results, checkpoint, losses):
    """A step that was trained again would have another time."""
    before = read_metrics(checkpoint, "tokens_per_second")
    assert read_metrics(results, "tokens_per_second")[: len(before)] == before
    assert len(before) < len(losses)
    assert read_metrics(results)[: len(losses)] == same_curve(losses)


@pytest.mark.parametrize("name", METHODS)
def test_golden_losses(release, new_job, name):
    results = new_job(name)
    assert read_metrics(results) == same_curve(release.run(name)["loss"])
    assert read_metrics(results, "grad_norm") == same_curve(release.run(name)["grad_norm"])


def test_golden_losses_notice_a_learning_rate_that_is_one_percent_off(release, new_job):
    results = new_job("full", "optimizer.lr=3.03e-3")
    assert read_metrics(results) != same_curve(release.run("full")["loss"])


@pytest.mark.parametrize("name", METHODS)
def test_a_new_job_goes_on_from_a_checkpoint(release, top, new_job, monkeypatch, name):
    checkpoint = volume_of(top, name) / "checkpoints/step-000000006"
    monkeypatch.setenv(RESUME_VARIABLE, f"file://{checkpoint}")
    assert_went_on(new_job(name), checkpoint, release.run(name)["loss"])


@pytest.mark.parametrize("variables", [[RESUME_VARIABLE], [RESUME_VARIABLE, MIRROR_VARIABLE]])
def test_a_new_job_goes_on_from_a_mirror(release, top, new_job, monkeypatch, variables):
    for variable in variables:
        monkeypatch.setenv(variable, f"file://{top}/mirror")
    monkeypatch.setenv("SHUNTER_JOB", "default/lora")
    newest = max(top.glob("mirror/step-*"))
    assert_went_on(new_job("lora"), newest, release.run("lora")["loss"])


@pytest.mark.parametrize("name", METHODS)
def test_a_restart_reads_the_stored_tokens_and_checkpoint(release, top, monkeypatch, name):
    workspace = Workspace(volume_of(top, name))
    shutil.rmtree(workspace.trained)
    workspace.summary.unlink()
    newest = max(workspace.checkpoints.glob("step-*"))
    monkeypatch.setenv("SHUNTER_ATTEMPT", "1")
    runtime = PRETRAIN if name == "pretrain" else []
    train(workspace, parse_settings([*runtime, *release.run(name)["args"]]), ALONE)
    assert_went_on(workspace.output, newest, release.run(name)["loss"])


def test_token_shards_serve_as_a_corpus(release, top, new_job):
    results = new_job("pretrain", corpus=volume_of(top, "pretrain") / "prepared")
    assert read_metrics(results) == same_curve(release.run("pretrain")["loss"])


@pytest.mark.parametrize("name", METHODS)
def test_trained_shards_give_the_weights_that_the_release_exported(release, top, name):
    workspace = Workspace(volume_of(top, name))
    exported = workspace.output.rename(top / "exported")
    workspace.output.mkdir()
    shutil.copy(exported / "metrics.jsonl", workspace.output)
    write_results(workspace, parse_settings(release.run(name)["args"]).given)
    files = [path.relative_to(exported) for path in exported.rglob("*.safetensors")]
    assert len(files) == (2 if "lora" in name else 1)
    for file in files:
        torch.testing.assert_close(load_file(workspace.output / file), load_file(exported / file))


def test_a_cached_download_is_not_fetched_again(top, tmp_path):
    rows = (top / "inputs/rows.jsonl").read_bytes()
    hub = Hub({"main": {"rows.jsonl": rows}})
    env = {"STORAGE_URI": "hf://org/name", "SHUNTER_CACHE": top / "home/cache"}
    env |= {"SHUNTER_WORKSPACE": tmp_path / "new", "HF_HOME": tmp_path / "hf", "HF_TOKEN": ""}
    with serving(hub.handler()) as endpoint:
        command = [sys.executable, "-m", "shunter_steps.initialize", "dataset"]
        run(*command, env=env | {"HF_ENDPOINT": endpoint}, check=True)
    assert (tmp_path / "new/dataset/rows.jsonl").read_bytes() == rows
    assert hub.fetched == []


@pytest.mark.parametrize("name", METHODS)
def test_every_check_of_a_stored_checkpoint_is_still_on(release, top, name):
    workspace = Workspace(volume_of(top, name))
    runtime = PRETRAIN if name == "pretrain" else []
    settings = parse_settings([*runtime, *release.run(name)["args"]])
    workload = Workload(Shape.of(stored_config(workspace.model)), settings, Topology())
    saved = Checkpoint.open(max(workspace.checkpoints.glob("step-*"))).fingerprint
    own = fingerprint_of(workspace, workload)
    assert not differences(saved, own)
    assert len(saved) >= 17
    for key in saved:
        (difference,) = differences(saved, {**own, key: "changed"})
        assert difference.startswith(key)
