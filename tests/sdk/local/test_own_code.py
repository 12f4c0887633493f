"""A user's own function in a local run: other frameworks, and going on after SIGTERM."""

import pytest
import torch

from shunter import CustomTrainer, FileInitializer, TrainerClient
from shunter.api.errors import InvalidInput
from shunter.backends.local.backend import LocalBackend
from tests.support.commands import cli, eventually
from tests.support.frameworks import CASES
from tests.support.own_code import example, going_on_from


@pytest.mark.parametrize("framework", ["jax", "xgboost"])
def test_a_framework_on_two_nodes(framework):
    client, (function, said) = TrainerClient(), CASES[framework]
    name = client.train(f"{framework}-distributed", trainer=CustomTrainer(function, num_nodes=2))
    assert said in list(client.get_job_logs(name, "node-1", follow=True))
    assert client.wait_for_job_status(name, polling_interval=0.1).status == "Complete"


def test_mpi_is_refused_with_what_runs_here():
    with pytest.raises(InvalidInput, match="use a cluster, or torch-distributed"):
        TrainerClient().train("deepspeed-distributed", trainer=CustomTrainer(CASES["jax"][0]))


def stop_and_go_on(client, name):
    def step():
        progress = LocalBackend().get(name).status.trainer_status
        return progress and progress.progress_percentage

    eventually(step)
    cli("suspend", name, check=True)
    eventually(lambda: not any(s.active for s in LocalBackend().get(name).status.jobs_status))
    cli("resume", name, check=True)
    client.wait_for_job_status(name, polling_interval=0.1)
    return going_on_from(client.get_job_logs(name))


def test_the_plain_example_goes_on(tmp_path):
    client = TrainerClient()
    name = example("plain_pytorch").submit(client, steps=80, nodes=1)
    assert 1 < stop_and_go_on(client, name) < 80
    cli("results", name, tmp_path / "out", check=True)
    assert torch.load(tmp_path / "out/model.pt")["weight"][0].tolist() == pytest.approx(
        [1] * 8, abs=0.01
    )


@pytest.mark.acceptance
def test_the_example_with_transformers_goes_on(tmp_path, tiny_model):
    model = FileInitializer(tiny_model.as_uri())
    name = example("transformers_trainer").submit(client := TrainerClient(), model, steps=600)
    assert 1 < stop_and_go_on(client, name) < 600
    cli("results", name, tmp_path / "out", check=True)
    assert (tmp_path / "out/model/model.safetensors").is_file()
