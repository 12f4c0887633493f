"""The URIs that a job which is run again cannot share with the first one."""

from pathlib import Path

from shunter.api.annotations import CHECKPOINTS_TO, EXPORT_REPLACE, EXPORT_TO, RESUME_FROM
from shunter.api.base import parse
from shunter.api.errors import InvalidInput
from shunter.api.trainjob import TrainJob
from shunter.api.uris import FileUri, S3Uri, Uri, parse_uri
from shunter.backends.base import Backend, StoredJob, Submission, runtime_for
from shunter.backends.local.backend import LocalBackend
from shunter.backends.local.preflight import absolute_address
from shunter.lifecycle.retention import exported_to
from shunter.planning.plan import job_annotations


def check_destinations(backend: Backend, first: StoredJob, submission: Submission) -> None:
    """Refuses at once what would fail the new job in `prepare`, or either job after training."""
    if not (runtime := backend.runtime_of(first)):
        return
    try:
        earlier = job_annotations(parse(TrainJob, first.body), runtime)
    except InvalidInput:  # so it never ran
        return
    new = job_annotations(submission.job, runtime_for(submission, backend))
    status, is_local = first.status, isinstance(backend, LocalBackend)

    def place(uri: str | None) -> Uri | None:
        if not uri:
            return None
        address = parse_uri(absolute_address(uri, submission.folder) if is_local else uri, "")
        if isinstance(address, S3Uri):
            return S3Uri(address.bucket, address.key.strip("/"))
        return address

    def holder(destination: Uri | None, what: str) -> str | None:
        if not first.is_over:
            return f'is where "{first.name}" sends its {what}'
        if is_local and isinstance(destination, FileUri) and _is_empty(destination.path):
            return None
        return f'holds the {what} of "{first.name}"'

    exports = [exported_to(first.body, status), None if first.is_over else earlier.export_to]
    export = place(new.export_to)
    is_shared = export and export in map(place, exports) and not new.export_replace
    if is_shared and (problem := holder(export, "results")):
        fix = f'choose another URI, or add the annotation {EXPORT_REPLACE}: "true" to replace them'
        raise InvalidInput(EXPORT_TO, f"{problem}; {fix}")

    mirror, start = place(new.checkpoints_to), place(new.resume_from)
    is_shared = mirror and mirror == place(earlier.checkpoints_to)
    # `prepare` lets a job go on from a mirror's checkpoints, or from others of the same run.
    goes_on = start and (start == mirror or start != place(earlier.resume_from))
    is_free = first.is_over and (goes_on or not status.checkpoint)
    if is_shared and not is_free and (problem := holder(mirror, "checkpoints")):
        other = f", or set {RESUME_FROM} to the same to go on from them" if first.is_over else ""
        raise InvalidInput(CHECKPOINTS_TO, f"{problem}; choose another URI{other}")


def _is_empty(directory: Path) -> bool:
    return not any(path.name[0] != "." for path in directory.glob("*"))
