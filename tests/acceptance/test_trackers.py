"""Real jobs, with both trackers on and JSON logs."""

import os
import subprocess

import pytest

from shunter.backends.local.backend import LocalBackend
from tests.support.builders import train_job
from tests.support.commands import BIN, eventually, read_metrics, shunter, write_yaml
from tests.support.faults import after_more_steps, worker
from tests.support.tiny import save_rows
from tests.support.trackers import QUIET, offline_run, running_mlflow

pytestmark = pytest.mark.acceptance


mlflow = pytest.fixture(running_mlflow)


def job_file(directory, name, model, mlflow, args, annotations=None, runtime="finetune"):
    data = save_rows(directory / "rows.jsonl")
    sources = {
        "model": {"storageUri": f"file://{model}"},
        "dataset": {"storageUri": f"file://{data}"},
    }
    variables = QUIET | {"MLFLOW_TRACKING_URI": mlflow.address, "WANDB_MODE": "offline"}
    variables |= {"SHUNTER_LOG_FORMAT": "json", "WANDB_CACHE_DIR": str(directory / "cache")}
    trainer = {"args": args, "env": [{"name": n, "value": v} for n, v in variables.items()]}
    return write_yaml(
        directory, train_job(name, runtime, annotations, initializer=sources, trainer=trainer)
    )


def assert_both_have(results, mlflow):
    losses = list(zip(read_metrics(results, "step"), read_metrics(results), strict=True))
    (run,) = mlflow.runs()
    assert (run["info"]["status"], mlflow.curve(run)) == ("FINISHED", losses)
    run_id, config, offline = offline_run(results)
    assert offline == losses
    assert {"key": "engine", "value": config["engine"]} in run["data"]["params"]
    return run_id, config


def test_one_run_through_a_kill_a_suspension_and_a_second_job(
    tmp_path, tiny_model, shunter_home, mlflow
):
    name, args = f"tracked-{os.getpid()}", ["max_steps=300", "save_every_n_steps=40"]
    path = job_file(tmp_path, name, tiny_model, mlflow, args)
    workspace = shunter_home / f"runs/{name}/volumes/initializer-{name}"
    client = subprocess.Popen([BIN / "shunter", "run", path])
    after_more_steps(workspace, 0, 50)
    (trainer := worker(f"shunter resume {name} --local", 0)).suspend()
    eventually(lambda: any(len(mlflow.curve(run)) >= 50 for run in mlflow.runs()))
    trainer.kill()
    after_more_steps(workspace, 1, 10)
    shunter("suspend", name, check=True)
    eventually(lambda: not LocalBackend().get(name).status.jobs_status[3].active)
    shunter("resume", name, check=True)
    assert client.wait() == 0
    first_id, config = assert_both_have(workspace / "output", mlflow)
    assert config["max_steps"] == 300
    log = shunter("logs", name, "--rank", "0").stdout.splitlines()
    assert [line for line in log if "---" in line] == [f"--- attempt {n} ---" for n in (1, 2, 3)]

    going_on = {"shunter/resume-from": f"file://{workspace}/checkpoints"}
    path = job_file(tmp_path, "second", tiny_model, mlflow, args, going_on)
    shunter("run", path, "--output", tmp_path / "out", check=True)
    assert assert_both_have(tmp_path / "out", mlflow)[0] == first_id


def test_torchtune(tmp_path, tiny_model, mlflow):
    args = ["global_batch_size=4", "max_steps=2", "optimizer.lr=1e-3"]
    path = job_file(tmp_path, "job", tiny_model, mlflow, args, runtime="torchtune-llama3.2-1b")
    shunter("run", path, "--output", tmp_path / "out", check=True)
    _, config = assert_both_have(tmp_path / "out", mlflow)
    assert (config["engine"], float(config["optimizer.lr"])) == ("torchtune", 1e-3)
