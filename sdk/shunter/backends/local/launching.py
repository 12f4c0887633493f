"""Fills a new run's folder, and starts and ends its runner."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import psutil

from shunter.api.runtime import Runtime
from shunter.api.status import ClaimChoice
from shunter.backends.base import Submission
from shunter.backends.local.output import request_output
from shunter.backends.local.processes import MARK, end_marked, marked_processes
from shunter.backends.local.run_folder import RunFolder, write_stored
from shunter.planning.initializer_claim import KEPT_LABEL
from shunter.planning.plan import Plan

POLL_SECONDS = 0.1


def launch(run: RunFolder, plan: Plan, runtime: Runtime, submission: Submission) -> None:
    (run.path / "logs").mkdir()
    for claim in plan.claims:
        if "ownerReferences" in claim["metadata"]:
            run.own_claim(claim["metadata"]["name"]).mkdir(parents=True)
    for name, keys in submission.secrets.items():
        (folder := run.path / "secrets" / name).mkdir(parents=True)
        for key, value in keys.items():
            (folder / key).write_text(value, encoding="utf-8")
    request = {"job": plan.job.manifest(), "runtime": runtime.manifest()}
    if choice := _beside_earlier_work(run, plan):
        request["claim"] = choice.manifest()
    with run.lock() as lock:
        write_stored(run.request, request | {"folder": str(submission.folder)})
        if submission.output:
            request_output(run, submission.output)
        start_runner(run, plan.job.metadata.uid, lock.fileno())


def _beside_earlier_work(run: RunFolder, plan: Plan) -> ClaimChoice | None:
    """As on a cluster, a job gets a directory on the volume that an earlier namesake kept."""
    choice, job = plan.claim, plan.job
    if not choice or not choice.created or not any(run.claim(choice.name).glob("*")):
        return None
    if not plan.has_checkpoints and KEPT_LABEL not in plan.claims[0]["metadata"]["labels"]:
        return None  # under JobSet's Retain, a user's own code finds its earlier files
    folder = f"{job.name}-{job.metadata.uid}"
    return choice.model_copy(update={"folder": folder, "created": False})


def start_runner(run: RunFolder, uid: str, lock: int) -> None:
    with run.log("runner").open("ab") as log:
        runner = subprocess.Popen(
            [sys.executable, "-P", "-m", "shunter.backends.local.runner", str(run.path)],
            env=os.environ | {MARK: f"runner/{uid}"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
    threading.Thread(target=runner.wait, daemon=True).start()  # or it would stay as a zombie


def stop_runner(run: RunFolder, uid: str, seconds: float) -> None:
    """It has that long to end the run's processes itself."""
    for runner in marked_processes(f"runner/{uid}", with_children=False):
        with contextlib.suppress(psutil.Error):
            runner.terminate()
    patience = time.monotonic() + seconds
    while run.has_runner() and time.monotonic() < patience:
        time.sleep(POLL_SECONDS)
    end_marked(f"runner/{uid}")
    end_marked(f"{uid}/")
