"""`shunter results`."""

import shutil
import tempfile
from pathlib import Path, PurePosixPath

from rich.filesize import decimal

from shunter.api.errors import InvalidInput
from shunter.api.status import ClaimChoice, Contents, TrainJobStatus
from shunter.backends.base import Backend, Refused, StoredJob, as_deleted
from shunter.backends.delivery import check_destination, deliver
from shunter.backends.local.backend import LocalBackend
from shunter.backends.outputs import Transfer, open_outputs
from shunter.cli.board import Board
from shunter.cli.output import complain, say
from shunter.lifecycle.retention import contents
from shunter.protocol.logs import Progress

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
            uid = job.uid if job.is_over else ""
            deliver(Path(stage), folder, uid, replace=replace, move=True, field=_FIELD)
    if isinstance(backend, LocalBackend) and job.is_over:
        backend.note_copy(job, folder)
    if transfer.links:
        complain(f"Left out these links, which lead to no file: {', '.join(transfer.links)}")
    if (
        job.is_deleted
        and contents(job.status) == Contents.CHECKPOINTS
        and "summary.json" not in names
    ):
        ways = f"`shunter resume {job.reference}` goes on from its checkpoints"
        complain(f"{job.name} was deleted before it wrote its model; {ways}")
    elif not job.is_over:
        complain(f"{job.name} is {job.phase}, so this is only what it has written so far")
    say(f"Fetched and checked {len(transfer.sizes)} file(s), {decimal(size)}, in {folder}")


def job_on_claim(backend: Backend, name: str, claim: str) -> StoredJob:
    """A job of which only a directory is left. Shunter writes no record on others' PVCs."""
    bare, _, uid = name.partition("@")
    folders = [h for h in backend.holdings(claim) if h.kind == "job"]
    found = [h for h in folders if h.label == bare and h.uid.startswith(uid)]
    if len(found) != 1:
        choices = ", ".join(f"{h.label}@{h.uid[:8]}" for h in found or folders) or "none"
        raise Refused("NAME", f'must name one job with a directory on "{claim}": {choices}')
    body = {"metadata": {"name": bare, "uid": found[0].uid}, "spec": {"runtimeRef": {"name": "-"}}}
    choice = ClaimChoice(name=claim, folder=found[0].name)
    return as_deleted(body, TrainJobStatus(claim=choice), is_whole=False)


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
