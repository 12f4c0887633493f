"""The recovery benchmark: a real model, killed every two minutes for ten."""

import json
import os
import re
import subprocess
import time
from itertools import pairwise
from statistics import mean

import pytest

from shunter.backends.local.backend import LocalBackend
from tests.support.builders import train_job
from tests.support.commands import BIN, eventually, read_metrics, shunter, write_yaml
from tests.support.faults import steps_done, worker

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1500)]
MINUTES, KILL_EVERY = 10, 120
PHASES = ("noticing and relaunching", "imports and set-up", "loading", "first step")


def phases_after_a_kill(command, workspace, attempt):
    def introductions():
        return len(re.findall("Rank 0 of 1", (workspace / "output/logs/rank-0.log").read_text()))

    moments, victim = [time.monotonic()], worker(command, 0)
    victim.kill()
    for has_come in (
        lambda: (process := worker(command, 0)) and process.pid != victim.pid,
        (workspace / f"checkpoints/attempts/{attempt}/start.json").exists,
        lambda: introductions() > attempt,
    ):
        eventually(has_come)
        moments.append(time.monotonic())
    kept = steps_done(workspace)
    eventually(lambda: steps_done(workspace) > kept)
    return [later - earlier for earlier, later in pairwise([*moments, time.monotonic()])]


def test_goodput(tmp_path, seed_tasks, shunter_home):
    name = f"goodput-{os.getpid()}"
    args = ["model.lora_rank=8", "global_batch_size=4", "tokenizer.max_seq_len=512"]
    args += ["epochs=100"]
    dataset = {"storageUri": f"file://{seed_tasks}"}
    job = train_job(name, "finetune", initializer={"dataset": dataset}, trainer={"args": args})
    workspace = shunter_home / f"runs/{name}/volumes/initializer-{name}"
    command, backend = f"shunter resume {name} --local", LocalBackend()
    with (tmp_path / "printed").open("w") as printed:
        client = subprocess.Popen(
            [BIN / "shunter", "run", write_yaml(tmp_path, job)], stdout=printed
        )
    eventually(lambda: (workspace / "prepared/dataset.json").exists(), 300)
    eventually(lambda: backend.get(name).phase == "Training")
    began, restarts = time.monotonic(), []
    for attempt in range(1, MINUTES * 60 // KILL_EVERY):
        time.sleep(began + attempt * KILL_EVERY - time.monotonic())
        restarts.append(phases_after_a_kill(command, workspace, attempt))
    time.sleep(began + MINUTES * 60 - time.monotonic())
    shunter("suspend", name, check=True)
    eventually(lambda: not backend.get(name).status.jobs_status[3].active)
    elapsed, status = time.monotonic() - began, backend.get(name).status
    client.terminate()
    client.wait()

    record = json.loads((max(workspace.glob("checkpoints/step-*")) / "checkpoint.json").read_text())
    in_steps = sum(read_metrics(workspace / "output", "seconds"))
    print(f"\n{record['step']} steps kept and {status.lost_steps} lost")
    print(
        f"goodput {status.goodput:.1%}, or {in_steps / elapsed:.1%} of the {elapsed:.0f} s in all"
    )
    print(f"saving blocked training for {record['saving_seconds'] / in_steps:.2%} of its time")
    print(f"from a kill to the next step: {mean(map(sum, restarts)):.1f} s")
    for phase, seconds in zip(PHASES, zip(*restarts, strict=True), strict=True):
        print(f"  {phase}: {mean(seconds):.1f} s")
    assert read_metrics(workspace / "output", "step") == list(range(1, record["step"] + 1))
    assert status.restarts == len(restarts)
    assert status.goodput == pytest.approx(in_steps / elapsed, abs=0.03)
