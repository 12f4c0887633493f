"""`shunter run`: submit, follow, and say where the model is."""

import contextlib
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.api.names import OUTPUT_PATH
from shunter.api.recovery import resume_command
from shunter.api.status import Phase, Reason
from shunter.backends.base import Backend, NotFound, StoredJob, Submission
from shunter.backends.delivery import check_destination, deliver
from shunter.backends.local.backend import LocalBackend
from shunter.cli.board import Board
from shunter.cli.follow import Follower
from shunter.cli.output import complain, say

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def run_job(backend: Backend, submission: Submission, output: Path | None, replace: bool) -> int:
    """Returns the exit status."""
    submit = partial(backend.submit, submission, replace=replace)
    return follow_job(backend, submission.job.name, submit, output, replace)


def follow_job(
    backend: Backend, name: str, start: Callable[[], None], output: Path | None, replace: bool
) -> int:
    is_local = isinstance(backend, LocalBackend)
    if output and not is_local:
        raise InvalidInput(
            "--output", "works with --local; on a cluster, use shunter results afterwards"
        )
    if output:
        check_destination(output, replace=replace)
    # A signal is only noted, so that no second Ctrl-C can cut the clean-up short.
    stops: list[int] = []
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda received, _: stops.append(received))
    start()
    try:
        say(f"Running {name} {backend.place}")
        with Board() as board:
            job = Follower(backend, board).follow(name, stopped=lambda: bool(stops))
    finally:
        if isinstance(backend, LocalBackend):
            if stops:
                complain("Stopping. A trainer first finishes its step and saves")
            with contextlib.suppress(NotFound):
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
    _announce_results(backend, job, output, replace)
    return 0


def _announce_results(backend: Backend, job: StoredJob, output: Path | None, replace: bool) -> None:
    results = backend.results(job)
    say(f"{job.name} is complete")
    if job.status.export_to:
        say(f"Exported to {job.status.export_to}")
    if not isinstance(backend, LocalBackend):
        if results:
            say(f"The results are on {results}")
            namespace = job.body["metadata"]["namespace"]
            say(f"To fetch them: shunter results -n {namespace} {job.name} DIR")
    elif results and Path(results).is_dir():
        if output:
            try:
                deliver(Path(results), output, job.body["metadata"]["uid"], replace=replace)
                backend.note_copy(job.name, output)
            except (InvalidInput, OSError):
                say(f"The results are in {results}")
                raise
        folder = output or Path(results)
        has_model = (folder / "model").is_dir()
        say(f"The model is in {folder / 'model'}" if has_model else f"The results are in {folder}")
    elif output:
        complain(f"The job wrote nothing to {OUTPUT_PATH} on a claim, so {output} got nothing")
