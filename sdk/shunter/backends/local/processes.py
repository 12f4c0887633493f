"""Starts a run's runner, and finds and stops all the processes of a run."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable

import psutil

from shunter.api.names import LOCAL_POD_VARIABLE
from shunter.api.runtime import Runtime
from shunter.api.status import PvcChoice
from shunter.backends.base import Submission
from shunter.backends.local.run_directory import POLL_SECONDS, RunDirectory
from shunter.backends.state_files import write_stored
from shunter.planning.plan import Plan
from shunter.planning.pvcs import KEPT_LABEL

# torchrun gives each worker its own session, and a killed parent leaves orphans. So the processes
# of a run are found by an inherited environment variable.
MARK = LOCAL_POD_VARIABLE
GRACE_SECONDS = 5


def marked_processes(prefix: str, *, with_children: bool = True) -> list[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK, "").startswith(prefix):
                found |= {process, *(process.children(recursive=True) if with_children else [])}
    return list(found)


def _end(processes: Iterable[psutil.Process], grace: float) -> None:
    """Send SIGTERM, then SIGKILL after the grace period, and wait for the processes to exit."""
    alive = list(processes)
    for stop, timeout in ((psutil.Process.terminate, grace), (psutil.Process.kill, GRACE_SECONDS)):
        for process in alive:
            with contextlib.suppress(psutil.Error):
                stop(process)
        deadline = time.monotonic() + timeout
        while (alive := list(filter(_is_alive, alive))) and time.monotonic() < deadline:
            time.sleep(0.02)


def end_marked(prefix: str, grace: float = GRACE_SECONDS) -> None:
    for _ in range(3):  # a process may fork while it is being stopped
        if not (processes := marked_processes(prefix)):
            return
        _end(processes, grace)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def launch(run: RunDirectory, plan: Plan, runtime: Runtime, submission: Submission) -> None:
    (run.path / "logs").mkdir()
    for pvc in plan.claims:
        if "ownerReferences" in pvc["metadata"]:
            run.own_volume(pvc["metadata"]["name"]).mkdir(parents=True)
    for name, keys in submission.secrets.items():
        (directory := run.path / "secrets" / name).mkdir(parents=True)
        for key, value in keys.items():
            (directory / key).write_text(value, encoding="utf-8")
    request = {"job": plan.job.manifest(), "runtime": runtime.manifest()}
    if choice := _directory_on_kept_volume(run, plan):
        request["claim"] = choice.manifest()
    with run.lock() as lock:
        write_stored(run.request, request | {"folder": str(submission.directory)})
        if submission.output:
            run.set_output(submission.output)
        start_runner(run, plan.job.metadata.uid, lock.fileno())


def _directory_on_kept_volume(run: RunDirectory, plan: Plan) -> PvcChoice | None:
    """Choose a subdirectory if an earlier job of this name kept the volume, as on a cluster."""
    choice, job = plan.claim, plan.job
    if not choice or not choice.created or not any(run.volume(choice.name).glob("*")):
        return None
    if not plan.has_checkpoints and KEPT_LABEL not in plan.claims[0]["metadata"]["labels"]:
        return None  # with JobSet's Retain, a user's own code expects its earlier files
    directory = f"{job.name}-{job.metadata.uid}"
    return choice.model_copy(update={"folder": directory, "created": False})


def start_runner(run: RunDirectory, uid: str, lock: int) -> None:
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
    threading.Thread(target=runner.wait, daemon=True).start()  # reaps the process


def stop_runner(run: RunDirectory, uid: str, seconds: float) -> None:
    """Give the runner `seconds` to stop the run, and then stop whatever is left."""
    for runner in marked_processes(f"runner/{uid}", with_children=False):
        with contextlib.suppress(psutil.Error):
            runner.terminate()
    deadline = time.monotonic() + seconds
    while run.has_runner() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    end_marked(f"runner/{uid}")
    end_marked(f"{uid}/")
