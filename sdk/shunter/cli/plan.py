"""`shunter plan`."""

from pathlib import Path

from shunter.api.documents import read_job_files
from shunter.api.errors import InvalidInput
from shunter.backends.base import Submission, runtime_for
from shunter.backends.local.preflight import with_absolute_addresses
from shunter.backends.shipped import ShippedRuntimes
from shunter.cli.estimate import estimate, print_estimate
from shunter.cli.output import Format, print_manifest
from shunter.cli.summary import print_plan
from shunter.planning.plan import preview
from shunter.planning.snapshot import snapshot


def show_plan(
    files: list[Path], form: Format | None, device: str | None, model_config: Path | None
) -> None:
    given = read_job_files(files)
    job = with_absolute_addresses(given.job, given.folder)
    runtime = runtime_for(Submission(job, given.runtimes), ShippedRuntimes())
    planned = preview(job, runtime)
    needs = estimate(planned, device, model_config)
    if form:
        items = [snapshot(job, runtime), *planned.objects()]
        print_manifest({"apiVersion": "v1", "kind": "List", "items": items}, form)
    else:
        print_plan(planned)
        print_estimate(planned, needs)
    if device and needs and (verdict := needs.verdict) and verdict.impossible:
        raise InvalidInput("--device", verdict.message)
