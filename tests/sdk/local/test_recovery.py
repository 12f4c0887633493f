"""A real local run, and what may befall it."""

import json
import os
import re
import subprocess

import pytest

from shunter.backends.local.backend import LocalBackend
from shunter.backends.local.processes import marked_processes
from tests.support.builders import train_job
from tests.support.commands import BIN, eventually, read_metrics, shunter, write_yaml
from tests.support.faults import after_more_steps, steps_done, worker
from tests.support.tiny import save_rows

STEPS = 400


def job_file(folder, model, name, *args, **annotations):
    data = save_rows(folder / "rows.jsonl")
    sources = {
        "model": {"storageUri": f"file://{model}"},
        "dataset": {"storageUri": f"file://{data}"},
    }
    own = {f"shunter/{key.replace('_', '-')}": value for key, value in annotations.items()}
    return write_yaml(
        folder, train_job(name, "finetune", own, initializer=sources, trainer={"args": args})
    )


def test_a_run_outlives_a_kill_a_stall_a_suspension_and_a_reboot(
    tmp_path, tiny_model, shunter_home
):
    name = f"run-{os.getpid()}"
    args = [f"max_steps={STEPS}", "save_every_n_steps=25"]
    path = job_file(
        tmp_path, tiny_model, name, *args, stall_timeout="5", checkpoints_to="file://./mirror"
    )
    backend, command = LocalBackend(), f"shunter resume {name} --local"
    workspace = shunter_home / f"runs/{name}/volumes/initializer-{name}"
    with (tmp_path / "printed").open("w") as printed:
        client = subprocess.Popen([BIN / "shunter", "run", path], stdout=printed, stderr=printed)

    after_more_steps(workspace, 0, 30)
    worker(command, 0).kill()
    after_more_steps(workspace, 1, 10)
    worker(command, 0).suspend()
    after_more_steps(workspace, 2, 10)
    killed, stalled = (event["message"] for event in backend.events(backend.job(name)))
    assert re.search(r"node failed: rank 0, \w+ .*step \d+: killed by SIGKILL", killed)
    assert "its process was stopped by a signal for 5 s" in stalled
    assert "shunter_steps/train/" in "".join(
        p.read_text() for p in workspace.parents[1].glob("logs/*node*")
    )

    lost = backend.job(name).status.lost_steps
    shunter("suspend", name, check=True)
    eventually(lambda: not backend.job(name).status.jobs_status[3].active)
    status = backend.job(name).status
    assert (status.checkpoint, status.lost_steps) == (steps_done(workspace), lost)
    assert list(tmp_path.glob(f"mirror/step-{status.checkpoint:09}-*/checkpoint.json"))
    shunter("resume", name, check=True)

    after_more_steps(workspace, 3, 10)
    uid = backend.job(name).body["metadata"]["uid"]
    for process in [client, *marked_processes(f"runner/{uid}")]:
        process.kill()
    client.wait()
    eventually(lambda: backend.job(name).status.ending)
    assert backend.job(name).status.message.endswith(command)
    shunter(*command.split()[1:], "--output", tmp_path / "out", check=True)

    assert read_metrics(tmp_path / "out", "step") == list(range(1, STEPS + 1))
    summary, status = (
        json.loads((tmp_path / "out/summary.json").read_text()),
        backend.job(name).status,
    )
    assert summary["restarts"] == status.restarts == 3
    assert lost <= summary["lost_steps"] == status.lost_steps <= 3 * 30
    assert 0 < summary["goodput"] == pytest.approx(status.goodput, abs=0.03)
    assert read_metrics(tmp_path / "mirror") == read_metrics(tmp_path / "out")


@pytest.mark.acceptance
def test_a_loss_that_is_not_finite_ends_the_run_and_says_how_to_go_on(tmp_path, tiny_model):
    wild = ["max_steps=9", "save_every_n_steps=1", "keep_last_n_checkpoints=9", "optimizer.lr=1e30"]
    failed = shunter("run", job_file(tmp_path, tiny_model, "wild", *wild))
    status = LocalBackend().job("wild").status
    assert (failed.returncode, status.reason, status.restarts) == (1, "FailedJobs", 0)
    assert "lower optimizer.lr" in status.message
    way_on = f"of step {status.checkpoint}. To go on from it: shunter resume wild --local"
    assert status.message.endswith(way_on)
    assert shunter("logs", "wild").output.strip().endswith(way_on)

    resume = ["resume", "wild", "--local", f"max_steps={status.checkpoint}"]
    assert "would train no step" in shunter(*resume, "optimizer.lr=1e-3").output
    again = shunter(*resume)
    assert f"Training will go on from step {status.checkpoint}" in again.output
    assert "wild-r2 is complete" in again.output
