"""Reports in a real local run."""

import json
import os
import subprocess
import textwrap

import pytest
import yaml

from shunter.backends.local.backend import LocalBackend
from tests.sdk.local.test_recovery import job_file
from tests.support.builders import runtime, step, train_job
from tests.support.cluster import free_port
from tests.support.commands import BIN, cli, read_metrics, write_yaml
from tests.support.faults import after_more_steps, worker


def run_script(folder, name, script, **env):
    command = ["python", "-c", textwrap.dedent(script)]
    steps = runtime(step("node", container={"command": command}), policy={})
    cli("run", "--local", write_yaml(folder, steps, train_job(name)), env=env, check=True)
    job = LocalBackend().get(name)
    return job.status, LocalBackend().history(job)


@pytest.mark.parametrize(
    "package", ["shunter", pytest.param("kubeflow.trainer", marks=pytest.mark.acceptance)]
)
def test_a_jobs_own_code_reports_past_a_proxy(tmp_path, package):
    script = f"""
        from {package} import update_trainjob_status
        import urllib.request
        assert urllib.request.proxy_bypass("127.0.0.1") and urllib.request.proxy_bypass("mine")
        update_trainjob_status(40, 90, {{"accuracy": 0.5, "<i>": "007 x"}})
    """
    dead = f"http://127.0.0.1:{free_port()}"
    proxies = {"http_proxy": dead, "HTTP_PROXY": dead, "no_proxy": "", "NO_PROXY": "mine"}
    status, history = run_script(tmp_path, f"own-{package[0]}", script, **proxies)
    reported = status.trainer_status
    assert reported.progress_percentage == 40
    assert reported.metric("<i>") == "007 x"
    assert {name: (s.axis, s.points[0][1]) for name, s in history.series.items()} == {
        "accuracy": ("time", 0.5)
    }
    assert [(span.step, span.outcome) for span in history.spans] == [("node", "succeeded")]


def test_bad_reports_are_refused_and_the_last_good_one_is_not_lost(tmp_path):
    script = """
        import http.client, os, urllib.parse
        from shunter import update_trainjob_status
        url = urllib.parse.urlsplit(os.environ["KUBEFLOW_TRAINER_SERVER_URL"])
        own = open(os.environ["KUBEFLOW_TRAINER_SERVER_TOKEN"]).read()
        def post(token, body, **headers):
            connection = http.client.HTTPConnection(url.netloc)
            connection.request("POST", url.path, body, {"Authorization": "Bearer " + token, **headers})
            return connection.getresponse().status
        assert [post("", "{}"), post("other", "{}"), post(own, "[")] == [403, 403, 422]
        assert post(own, None, **{"Content-Length": "65537"}) == 413
        assert update_trainjob_status("not a number") is False
        for step in range(1, 80):
            update_trainjob_status(step, metrics={"step": step, "loss": 1 / step})
    """  # noqa: E501
    status, history = run_script(tmp_path, "refusals", script)
    assert status.trainer_status.progress_percentage == 79
    assert history.series["loss"].points[-1][0] == 79


@pytest.mark.acceptance
def test_curves_are_whole_after_a_kill_and_in_a_job_that_resumes(
    tmp_path, tiny_model, shunter_home
):
    backend, name = LocalBackend(), f"curves-{os.getpid()}"
    workspace = shunter_home / f"runs/{name}/volumes/initializer-{name}"
    path = job_file(tmp_path, tiny_model, name, "max_steps=150", "save_every_n_steps=25")
    client = subprocess.Popen([BIN / "shunter", "run", "--local", path], stdout=subprocess.DEVNULL)
    after_more_steps(workspace, 0, 30)
    worker(f"shunter resume {name} --local", 0).kill()
    assert client.wait() == 0

    status, history = backend.get(name).status, backend.history(backend.get(name))
    losses = read_metrics(workspace / "output")
    assert [y for _, y in history.series["loss"].points] == pytest.approx(losses, rel=1e-5)
    assert {"lr", "tokens_per_second", "node-0/memory"} <= history.series.keys()
    assert status.trainer_status.progress_percentage == 100
    summary = json.loads((workspace / "output/summary.json").read_text())
    assert status.lost_steps == summary["lost_steps"]
    assert [mark.kind for mark in history.marks].count("restart") == 1
    assert {25, 125} <= {mark.step for mark in history.marks if mark.kind == "checkpoint"}
    assert [s.outcome for s in history.spans if s.step == "node"] == ["failed", "succeeded"]

    address = f"file://{workspace}/checkpoints"
    path = job_file(tmp_path, tiny_model, f"{name}-b", "max_steps=155", resume_from=address)
    cli("run", "--local", path, check=True)
    later = backend.history(backend.get(f"{name}-b"))
    assert [x for x, _ in later.series["loss"].points] == list(range(1, 156))
    assert [span.cached for span in later.spans if span.step == "prepare"] == [True]


@pytest.mark.acceptance
def test_torchtune_reports(tmp_path, tiny_model):
    path = job_file(tmp_path, tiny_model, "tune", "global_batch_size=4", "epochs=2")
    job = yaml.safe_load(path.read_text())
    job["spec"]["runtimeRef"]["name"] = "torchtune-smollm2-135m"
    cli("run", "--local", write_yaml(tmp_path, job), "--output", tmp_path / "out", check=True)
    done = LocalBackend().get("tune")
    series = LocalBackend().history(done).series
    losses = read_metrics(tmp_path / "out")
    assert [y for _, y in series["loss"].points] == pytest.approx(losses, rel=1e-5)
    assert done.status.trainer_status.progress_percentage == 100
