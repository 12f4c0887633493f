"""Runs a command, and sees that SIGTERM reaches whatever in it has something to save."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

import psutil

from shunter_steps.core.step import StepError

STOPPED = 128 + signal.SIGTERM
_SHELLS = ("sh", "bash", "dash")


def run_command(
    command: Sequence[str], environment: Mapping[str, str] | None = None, *, saves: bool = True
) -> int:
    """Returns its exit code as a shell would, and never 0 after SIGTERM.

    If it `saves` nothing, every one of its processes gets the signal.
    """
    stopping: list[psutil.Process] = []
    asked = False

    def ask(*_: object) -> None:
        nonlocal asked
        asked = True

    before = signal.signal(signal.SIGTERM, ask)
    try:
        child = subprocess.Popen(command, env=environment)
        while child.poll() is None and not asked:
            time.sleep(0.05)
        if child.returncode is None:
            stopping = _stop(psutil.Process(child.pid), saves)
        code = child.wait()
        # A shell dies at once, and the container would end under the script that it started.
        while any(map(_is_running, stopping)):
            time.sleep(0.05)
    except FileNotFoundError:
        raise StepError(f"the image has no {command[0]}; correct spec.trainer.command") from None
    finally:
        signal.signal(signal.SIGTERM, before)
    return 128 - code if code < 0 else code or STOPPED * asked


def _stop(root: psutil.Process, saves: bool) -> list[psutil.Process]:
    """Returns the processes to wait for."""
    targets = list(_addressees(root)) if saves else [root, *root.children(recursive=True)]
    for process in targets:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    return targets


def _addressees(process: psutil.Process) -> Iterator[psutil.Process]:
    """A shell would not pass it on, and torchrun would allow its workers only 30 seconds."""
    with contextlib.suppress(psutil.Error):
        children = process.children()
        if workers := list(filter(_is_a_worker, children)):
            yield from workers
            return
        yield process
        if process.name() in _SHELLS:
            for child in children:
                yield from _addressees(child)


def _is_a_worker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "TORCHELASTIC_RUN_ID" in process.environ()
    return False


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
