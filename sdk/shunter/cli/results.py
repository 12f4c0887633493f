"""`shunter export`: sends a finished job's results again."""

import contextlib
from pathlib import Path

from shunter.api.annotations import EXPORT_REPLACE, EXPORT_TO
from shunter.api.base import parse
from shunter.api.names import Role
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Backend, BackendError, Refused
from shunter.backends.local.backend import LocalBackend
from shunter.backends.local.preflight import absolute_address
from shunter.cli.output import say
from shunter.client.deletion_guard import find_job, has_trained
from shunter.lifecycle.retention import EXPORTED_PREFIX
from shunter.planning.plan import helper_plan
from shunter.protocol.logs import ERROR_PREFIX, message_of, parse_progress


def export_again(backend: Backend, name: str, address: str | None, replace: bool) -> None:
    job = find_job(backend, name)
    if address and isinstance(backend, LocalBackend):
        address = absolute_address(address, Path.cwd())
    annotations = job.body["metadata"].setdefault("annotations", {})
    if address and address != annotations.get(EXPORT_TO):
        annotations[EXPORT_TO] = address
        annotations.pop(EXPORT_REPLACE, None)  # that was said of another place
    if replace:
        annotations[EXPORT_REPLACE] = "true"
    if not (runtime := backend.runtime_of(job)):
        raise Refused("", f'the runtime of "{job.name}" is gone; copy the results from its claim')
    planned = helper_plan(parse(TrainJob, job.body), runtime)
    if not planned.export_to or not (exporter := planned.step(Role.EXPORTER)):
        raise Refused("--to", f'is needed, since "{job.name}" has no {EXPORT_TO}')
    # A deleted job's PVC alone knows whether it finished, so its exporter says.
    if not job.is_deleted and not (job.status.ending and has_trained(job, planned)):
        raise Refused("", f'job "{job.name}" is {job.phase}, and has no finished results to send')
    cause = None
    try:
        for line in map(message_of, backend.run_again(job, exporter)):
            if line.startswith(ERROR_PREFIX):
                cause = line.removeprefix(ERROR_PREFIX)
            elif not parse_progress(line):
                say(line)
    except BackendError as error:
        raise BackendError(cause or str(error)) from None
    if not job.is_deleted:
        with contextlib.suppress(BackendError):  # its PVC then merely outlives it
            backend.annotate(job, {EXPORTED_PREFIX + job.uid: planned.export_to})
