"""A local run's `--output`. The run remembers it, so that it is written whoever resumes the run."""

import contextlib
from pathlib import Path

from shunter.backends.base import Output
from shunter.backends.delivery import RECORD, deliver, holds_results
from shunter.backends.local.run_folder import Damaged, RunFolder, read_stored, write_stored


def output_to(directory: Path, *, replace: bool) -> Output:
    return Output(directory.absolute(), _whose(directory) if replace else None)


def request_output(run: RunFolder, output: Output) -> None:
    wanted = {"directory": str(output.directory), "replaces": output.replaces}
    write_stored(run.request, read_stored(run.request) | {"output": wanted})


def requested_output(run: RunFolder) -> Output | None:
    with contextlib.suppress(Damaged):
        if wanted := read_stored(run.request).get("output"):
            return Output(Path(wanted["directory"]), wanted["replaces"])
    return None


def write_output(output: Output, results: Path, uid: str) -> None:
    """Days may have passed, so only what was there when the run began is replaced."""
    if not holds_results(output.directory, uid):
        replace = _whose(output.directory) in (output.replaces, uid)
        deliver(results, output.directory, uid, replace=replace)


def note_copy(run: RunFolder, directory: Path) -> None:
    write_stored(run.copy, {"folder": str(directory.absolute())})


def _whose(directory: Path) -> str:
    return str(read_stored(directory / RECORD).get("uid", "")) if directory.is_dir() else ""
