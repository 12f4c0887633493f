"""`shunter resume`: a suspended job goes on, and so does one that failed or was deleted."""

from collections.abc import Sequence
from pathlib import Path

from shunter.backends.base import Backend
from shunter.backends.local.backend import LocalBackend
from shunter.cli.output import say
from shunter.cli.run import checked_output, follow_job
from shunter.client.deletion_guard import find_job
from shunter.client.resumption import resumption


def resume_job(
    backend: Backend, name: str, settings: Sequence[str], nodes: int | None, output: Path | None
) -> int:
    """Returns the exit status."""
    job = find_job(backend, name)
    local = backend if isinstance(backend, LocalBackend) else None
    remembered = local and local.output_of(job)
    if remembered and output and remembered.directory == output.absolute():
        output = None
    way_on = resumption(backend, job, settings, nodes, checked_output(backend, output, False))
    if job.is_over or (local and not local.has_runner(job)):
        return follow_job(backend, way_on.name, way_on.start)
    way_on.start()
    say(f"Resumed {name}")
    return 0
