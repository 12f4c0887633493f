"""`shunter run`: submit, follow, and say where the model is."""

import contextlib
import dataclasses
import signal
from collections.abc import Callable
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.api.names import OUTPUT_PATH
from shunter.api.status import Phase, Reason
from shunter.backends.base import Backend, NotFound, Output, StoredJob, Submission
from shunter.backends.delivery import check_destination
from shunter.backends.local.backend import LocalBackend
from shunter.backends.local.output import output_to, write_output
from shunter.cli.board import Board
from shunter.cli.delete import say_kept
from shunter.cli.follow import Follower
from shunter.cli.output import complain, say
from shunter.client.deletion_guard import replace_job
from shunter.protocol.termination import resume_command

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def run_job(backend: Backend, submission: Submission, output: Path | None, replace: bool) -> int:
    """Returns the exit status."""
    submission = dataclasses.replace(submission, output=checked_output(backend, output, replace))

    def start() -> None:
        if not replace:
            backend.submit(submission)
        elif kept := replace_job(backend, submission):
            say_kept(backend, kept)

    return follow_job(backend, submission.job.name, start)


def checked_output(backend: Backend, directory: Path | None, replace: bool) -> Output | None:
    if not directory:
        return None
    if not isinstance(backend, LocalBackend):
        raise InvalidInput(
            "--output", "works with --local; on a cluster, use shunter results afterwards"
        )
    check_destination(directory, replace=replace)
    return output_to(directory, replace=replace)


def follow_job(backend: Backend, name: str, start: Callable[[], None]) -> int:
    is_local = isinstance(backend, LocalBackend)
    # A signal is only noted, so that no second Ctrl-C can cut the clean-up short.
    stops: list[int] = []
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda received, _: stops.append(received))
    start()
    uid = backend.job(name).uid
    try:
        say(f"Running {name} {backend.place}")
        with Board() as board:
            job = Follower(backend, board, uid).follow(name, stopped=lambda: bool(stops))
    finally:
        if isinstance(backend, LocalBackend):
            if stops:
                complain("Stopping. A trainer first finishes its step and saves")
            with contextlib.suppress(NotFound):
                if backend.job(name).uid == uid:
                    backend.stop(name)
    flag = " --local" if is_local else f" -n {job.body['metadata']['namespace']}"
    if not job.status.ending:
        goes_on = f"{name} goes on {backend.place}; `shunter delete{flag} {name}` ends it"
        complain(f"Stopped {name}; `{resume_command(name, None)}` goes on" if is_local else goes_on)
        return 128 + stops[0]
    if job.phase == Phase.FAILED:
        complain(f"{name} failed: {job.status.message}")
        if job.status.reason not in (Reason.INVALID, Reason.NOT_SUPPORTED):
            complain(f"The log: shunter logs{flag} {name}")
            return 1
        return 2
    _announce_results(backend, job)
    return 0


def _announce_results(backend: Backend, job: StoredJob) -> None:
    results = backend.results(job)
    warning = job.status.warning
    say(f"{job.name} is complete" + (f", but {warning}" if warning else ""))
    if job.status.export_to:
        say(f"Exported to {job.status.export_to}")
    if not isinstance(backend, LocalBackend):
        if results:
            say(f"The results are on {results}")
            namespace = job.body["metadata"]["namespace"]
            say(f"To fetch them: shunter results -n {namespace} {job.name} DIR")
        return
    output = backend.output_of(job)
    if results and Path(results).is_dir():
        if output:
            try:  # the runner has, unless that failed
                write_output(output, Path(results), job.uid)
                backend.note_copy(job, output.directory)
            except (InvalidInput, OSError):
                say(f"The results are in {results}")
                raise
        folder = _shortest(output.directory) if output else Path(results)
        has_model = (folder / "model").is_dir()
        say(f"The model is in {folder / 'model'}" if has_model else f"The results are in {folder}")
    elif output:
        complain(f"The job wrote nothing to {OUTPUT_PATH} on a claim, so --output got nothing")


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
