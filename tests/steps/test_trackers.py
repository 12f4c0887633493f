"""The senders, fed through MetricsLog as every engine feeds them."""

import os
import socket
import sys

import pytest

from shunter_steps.telemetry.trackers.senders import Outcome, TrackedRun, Tracker, wanted_trackers
from tests.support.commands import run
from tests.support.trackers import QUIET, MlflowServer, offline_run, unused_address

# argv: first step, last step, how it ends, settings. The loss is the step plus the attempt's share.
TRAINER = """
import os, sys
from pathlib import Path
from shunter_steps.telemetry.metrics import MetricsLog
from shunter_steps.core.step import run_step
from shunter_steps.telemetry.trackers.senders import Outcome, end_senders, send_remaining_metrics
from shunter_steps.core.workspace import Workspace

def train(first, last, ending):
    saved = Path(f"step-{first - 1}/metrics.jsonl") if first > 1 else None
    workspace = Workspace.from_environment()
    metrics = MetricsLog(workspace, workspace.root, last, saved, False)
    for step in range(first, last + 1):
        metrics.add({"step": step, "loss": step + first / 1000, "tokens_per_second": 1})
        if step % 60 == 0:
            (folder := Path(f"step-{step}")).mkdir(exist_ok=True)
            metrics.copy_until(step, folder / "metrics.jsonl")
    end_senders(Outcome.STOPPED, float(ending))

if sys.argv[1] == "export":
    run_step(lambda: send_remaining_metrics(Workspace.from_environment()))
run_step(lambda: train(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
"""
KEY = "0123456789abcdef0123456789abcdef01234567"


def step_of(directory, job, *arguments, **variables):
    homes = {f"WANDB_{name}_DIR": directory / "home" for name in ("CACHE", "CONFIG", "DATA")}
    env = QUIET | homes | {"SHUNTER_WORKSPACE": directory / job, "SHUNTER_SCRATCH": directory}
    env |= {"SHUNTER_JOB": f"team/{job}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0} | variables
    return run(sys.executable, "-c", TRAINER, *arguments, env=env, cwd=directory, check=True).output


def curve(first, last, attempt_from):
    return [(step, step + attempt_from / 1000) for step in range(first, last + 1)]


@pytest.fixture
def mlflow(tmp_path):
    server = MlflowServer(tmp_path)
    yield server
    server.stop()


def test_mlflow_resumes_after_the_last_step_unless_the_settings_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", os.environ | QUIET)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    from mlflow import MlflowClient

    from shunter_steps.telemetry.trackers.to_mlflow import MlflowRun

    first = TrackedRun("id", "a", 0, ["seed=1"])
    MlflowRun(first).send([(step, {"loss": step / 2}) for step in (1, 2, 3)])
    assert MlflowRun(first).sent == 3
    resumed = MlflowRun(TrackedRun("id", "a", 2, ["seed=7"]))
    assert resumed.sent == 2
    resumed.close(Outcome.FINISHED)

    (sent,) = MlflowClient().search_runs(["0"])
    assert sent.info.status == "FINISHED"
    assert sent.data.metrics == {"loss": 1.5}
    assert sent.data.params["seed"] == "1"
    assert sent.data.params["after_step_2.seed"] == "7"


def test_an_mlflow_outage_is_a_warning_without_the_password(tmp_path):
    uri = unused_address().replace("//", "//me:open-sesame@")
    said = step_of(tmp_path, "a", 1, 2, 120, MLFLOW_TRACKING_URI=uri)
    assert "MLflow is behind" in said
    assert "open-sesame" not in said


@pytest.mark.acceptance
def test_one_mlflow_run_through_an_outage_a_restart_and_a_new_job(tmp_path, mlflow):
    uri = mlflow.address.replace("//", "//me:open-sesame@")
    env = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_EXPERIMENT_NAME": "it's ours"}
    said = step_of(tmp_path, "a", 1, 70, 120, "seed=1", **env)
    assert "MLflow is behind" in said

    mlflow.start()
    said += step_of(tmp_path, "a", 61, 65, 120, "seed=1", **env)
    said += step_of(tmp_path, "a", 61, 130, 120, "seed=1", **env)
    (sent,) = mlflow.runs()
    assert sent["info"]["run_name"] == "a"
    assert sent["info"]["status"] == "KILLED"
    assert mlflow.curve(sent) == curve(1, 60, 1) + curve(61, 130, 61)

    step_of(tmp_path, "b", 121, 140, 120, "seed=7", MLFLOW_TRACKING_URI=unused_address())
    said += step_of(tmp_path, "b", "export", **env)
    (sent,) = mlflow.runs()
    assert sent["info"]["status"] == "FINISHED"
    assert mlflow.curve(sent)[120:] == sorted(curve(121, 130, 61) + curve(121, 140, 121))
    parameters = {entry["key"]: entry["value"] for entry in sent["data"]["params"]}
    assert parameters["seed"] == "1"
    assert parameters["after_step_120.seed"] == "7"
    assert sent["info"]["run_id"] in said
    assert "open-sesame" not in said


def test_one_offline_wandb_run_without_the_abandoned_steps(tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_API_KEY": KEY}
    said = step_of(tmp_path, "a", 1, 70, 120, "seed=3", **env)
    first_id, _, _ = offline_run(tmp_path / "a/output")
    said += step_of(tmp_path, "b", 61, 400, 120, "seed=3", **env)
    said += step_of(tmp_path, "b", "export", **env)
    run_id, config, losses = offline_run(tmp_path / "b/output")
    assert run_id == first_id
    assert config["seed"] == 3
    assert losses == curve(1, 60, 1) + curve(61, 400, 61)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert KEY not in said
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_trackers_that_never_answer_hold_nothing_up(tmp_path):
    """`run` returns only when the senders, which share its output, have gone too."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {"MLFLOW_TRACKING_URI": address, "MLFLOW_HTTP_REQUEST_TIMEOUT": 9999}
        env |= {"WANDB_BASE_URL": address, "WANDB_API_KEY": KEY, "WANDB_INIT_TIMEOUT": 9999}
        said = step_of(tmp_path, "a", 1, 70, 0, **env)
    assert "[70/70 steps]" in said
    assert KEY not in said


def test_a_missing_library_is_named_with_the_fix(tmp_path):
    (tmp_path / "mlflow.py").write_text("raise ModuleNotFoundError('no mlflow')")
    env = {"PYTHONPATH": tmp_path, "MLFLOW_TRACKING_URI": unused_address()}
    assert '".[trackers]"' in step_of(tmp_path, "a", 1, 2, 120, **env)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, []),
        ({"WANDB_PROJECT": "p"}, [Tracker.WANDB]),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "disabled"}, []),
        ({"WANDB_API_KEY": KEY, "WANDB_DISABLED": "True"}, []),
        ({"MLFLOW_TRACKING_URI": "x", "WANDB_MODE": "offline"}, list(Tracker)),
    ],
)
def test_their_own_variables_switch_them_on(monkeypatch, variables, wanted):
    monkeypatch.setattr("os.environ", variables)
    assert wanted_trackers() == wanted
