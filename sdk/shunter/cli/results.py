"""`shunter results` and `shunter export`, which download and upload a job's results."""

import contextlib
import shutil
import tempfile
from pathlib import Path, PurePosixPath

from rich.filesize import decimal

from shunter.api.annotations import EXPORT_REPLACE, EXPORT_TO
from shunter.api.base import parse
from shunter.api.errors import BackendError, InvalidInput
from shunter.api.names import Role
from shunter.api.status import Contents, Phase, PvcChoice, TrainJobStatus
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Backend, Refused, StoredJob, as_deleted, pick_job
from shunter.backends.local.preflight import absolute_uri
from shunter.backends.results import check_destination, copy_results
from shunter.backends.volume import Transfer
from shunter.cli.output import complain, say
from shunter.cli.progress import ProgressDisplay
from shunter.lifecycle.retention import EXPORTED_PREFIX, contents
from shunter.planning.plan import helper_plan
from shunter.protocol.logs import ERROR_PREFIX, Progress, message_of, parse_progress

_FIELD = "DIR"


def fetch_results(backend: Backend, job: StoredJob, directory: Path, replace: bool) -> None:
    check_destination(directory, replace=replace, names=(), field=_FIELD)
    volume = backend.require_volume(job)
    # A job that runs again keeps its UID, so a copy made earlier must not pass for its results.
    is_final = job.is_over and not (job.phase == Phase.FAILED and backend.can_reopen)
    with volume.open() as reader, reader.read("*", {}) as transfer:
        if not transfer.sizes:
            raise Refused("", f'job "{job.name}" is {job.phase}, and has written no results')
        names = sorted({PurePosixPath(name).parts[0] for name in transfer.sizes})
        check_destination(directory, replace=replace, names=names, field=_FIELD)
        directory.mkdir(parents=True, exist_ok=True)
        if (size := sum(transfer.sizes.values())) > (free := shutil.disk_usage(directory).free):
            problem = f"{directory} has {decimal(free)} free, and the results take {decimal(size)}"
            raise InvalidInput(_FIELD, f"{problem}; choose another directory")
        # Stage the files until all of them have been verified.
        with tempfile.TemporaryDirectory(prefix=".shunter-arriving-", dir=directory) as stage:
            _receive(transfer, Path(stage))
            uid = job.uid if is_final else ""
            copy_results(Path(stage), directory, uid, replace=replace, move=True, field=_FIELD)
    if is_final:
        volume.record_copy(directory)
    if transfer.links:
        complain(f"Left out these links, which lead to no file: {', '.join(transfer.links)}")
    is_unfinished = contents(job.status) == Contents.CHECKPOINTS and "summary.json" not in names
    if job.is_deleted and is_unfinished:
        ways = f"`shunter resume {job.reference}` resumes from its checkpoints"
        complain(f"{job.name} was deleted before it wrote its model; {ways}")
    elif not job.is_over:
        complain(f"{job.name} is {job.phase}, so this is only what it has written so far")
    say(f"Fetched and verified {len(transfer.sizes)} file(s), {decimal(size)}, in {directory}")


def job_on_pvc(backend: Backend, name: str, pvc: str) -> StoredJob:
    """Find a deleted job by its directory, as a user's own PVC carries no records of jobs."""
    jobs = []
    for entry in (entry for entry in backend.cache_entries(pvc) if entry.kind == "job"):
        metadata = {"name": entry.label, "uid": entry.uid}
        body = {"metadata": metadata, "spec": {"runtimeRef": {"name": "-"}}}
        status = TrainJobStatus(claim=PvcChoice(name=pvc, folder=entry.name))
        jobs.append(as_deleted(body, status, is_whole=False))
    if not (job := pick_job(jobs, name)):
        choices = ", ".join(other.reference for other in jobs) or "none"
        raise Refused("NAME", f'must name one job with a directory on "{pvc}": {choices}')
    return job


def _receive(transfer: Transfer, stage: Path) -> None:
    done, total = 0, sum(transfer.sizes.values())
    with ProgressDisplay() as display:
        display.set_state("results", "running")
        for name in transfer.sizes:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            with (stage / name).open("xb") as file:
                for chunk in transfer.chunks(name):
                    done += file.write(chunk)
                    display.set_progress("results", Progress(done, total, "bytes"))
        display.set_state("results", "done")


def export_again(backend: Backend, name: str, uri: str | None, replace: bool) -> None:
    job = backend.find(name)
    if uri and backend.shares_files:
        uri = absolute_uri(uri, Path.cwd())
    if uri and uri != job.annotations.get(EXPORT_TO):
        # Permission to replace was given for the earlier URI only.
        job = job.with_annotations({EXPORT_TO: uri, EXPORT_REPLACE: None})
    if replace:
        job = job.with_annotations({EXPORT_REPLACE: "true"})
    if not (runtime := backend.runtime_of(job)):
        raise Refused("", f'the runtime of "{job.name}" is gone; copy the results from its PVC')
    planned = helper_plan(parse(TrainJob, job.body), runtime)
    if not planned.export_to or not (exporter := planned.step(Role.EXPORTER)):
        raise Refused("--to", f'is needed, since "{job.name}" has no {EXPORT_TO}')
    # A deleted job has no status, so its exporter checks that training finished.
    if not job.is_deleted and not (job.status.ending and job.has_trained(planned)):
        raise Refused("", f'job "{job.name}" is {job.phase}, and has no finished results to export')
    cause = None
    try:
        for line in map(message_of, backend.run_step(job, exporter)):
            if line.startswith(ERROR_PREFIX):
                cause = line.removeprefix(ERROR_PREFIX)
            elif not parse_progress(line):
                say(line)
    except BackendError as error:
        raise BackendError(cause or str(error)) from None
    if not job.is_deleted:
        exported = {EXPORTED_PREFIX + job.uid: planned.export_to}
        with contextlib.suppress(BackendError, Refused):  # without it, the PVC is merely kept
            backend.patch(job, {"metadata": {"annotations": exported}})
