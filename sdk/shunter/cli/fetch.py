"""`shunter results`."""

import shutil
import tempfile
from pathlib import Path, PurePosixPath

from rich.filesize import decimal

from shunter.api.errors import InvalidInput
from shunter.api.log_lines import Progress
from shunter.backends.base import Backend, Refused, StoredJob
from shunter.backends.delivery import check_destination, deliver
from shunter.backends.local.backend import LocalBackend
from shunter.backends.outputs import Transfer, open_outputs
from shunter.cli.board import Board
from shunter.cli.output import complain, say

_FIELD = "DIR"


def fetch_results(backend: Backend, job: StoredJob, folder: Path, replace: bool) -> None:
    check_destination(folder, replace=replace, names=(), field=_FIELD)
    with open_outputs(backend, job) as outputs, outputs.read("*", {}) as transfer:
        if not transfer.sizes:
            raise Refused("", f'job "{job.name}" is {job.phase}, and has written no results')
        names = sorted({PurePosixPath(name).parts[0] for name in transfer.sizes})
        check_destination(folder, replace=replace, names=names, field=_FIELD)
        folder.mkdir(parents=True, exist_ok=True)
        if (size := sum(transfer.sizes.values())) > (free := shutil.disk_usage(folder).free):
            problem = f"{folder} has {decimal(free)} free, and the results take {decimal(size)}"
            raise InvalidInput(_FIELD, f"{problem}; choose another folder")
        # Nothing takes its name before everything has been checked.
        with tempfile.TemporaryDirectory(prefix=".shunter-arriving-", dir=folder) as stage:
            _receive(transfer, Path(stage))
            uid = job.body["metadata"]["uid"] if job.status.ending else ""
            deliver(Path(stage), folder, uid, replace=replace, move=True, field=_FIELD)
    if isinstance(backend, LocalBackend) and job.status.ending:
        backend.note_copy(job.name, folder)
    if transfer.links:
        complain(f"Left out these links, which lead to no file: {', '.join(transfer.links)}")
    if not job.status.ending:
        complain(f"{job.name} is {job.phase}, so this is only what it has written so far")
    say(f"Fetched and checked {len(transfer.sizes)} file(s), {decimal(size)}, in {folder}")


def _receive(transfer: Transfer, stage: Path) -> None:
    done, total = 0, sum(transfer.sizes.values())
    with Board() as board:
        board.set_state("results", "running")
        for name in transfer.sizes:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            with (stage / name).open("xb") as file:
                for chunk in transfer.chunks(name):
                    done += file.write(chunk)
                    board.set_progress("results", Progress(done, total, "bytes"))
        board.set_state("results", "done")
