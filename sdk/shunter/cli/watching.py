"""The commands that look at jobs and change nothing."""

import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from shunter.cli.flags import Form, Local, Name, Namespace, chosen_backend
from shunter.cli.output import age, complain, print_manifest, print_table, say


def list_jobs(local: Local = False, namespace: Namespace = None, form: Form = None) -> None:
    """List the jobs, and the deleted ones whose results or checkpoints were kept."""
    backend = chosen_backend(local, namespace)
    jobs = backend.jobs()
    if form:
        print_manifest({"apiVersion": "v1", "kind": "List", "items": [j.body for j in jobs]}, form)
        return
    deleted = backend.deleted_jobs()
    names = Counter(job.name for job in [*jobs, *deleted])
    rows = [
        (
            job.name if names[job.name] == 1 else job.reference,
            job.runtime_ref.name,
            job.phase,
            age(job.body["metadata"]["creationTimestamp"]),
        )
        for job in [*jobs, *deleted]
    ]
    if rows:
        print_table([("NAME", "RUNTIME", "PHASE", "AGE"), *rows])
    else:
        say(f"No jobs {backend.place}")
    if deleted:
        complain(
            "A deleted job's volume is kept: `shunter results`, `resume` and `delete` reach it"
        )


def status(
    name: Name, local: Local = False, namespace: Namespace = None, form: Form = None
) -> None:
    """Show what a job is doing, or how it ended."""
    from shunter.cli.summary import print_status
    from shunter.client.deletion_guard import find_job

    backend = chosen_backend(local, namespace)
    job = find_job(backend, name)
    print_manifest(job.body, form) if form else print_status(backend, job)


def logs(
    name: Name,
    local: Local = False,
    namespace: Namespace = None,
    step: Annotated[
        str | None,
        typer.Option(help="Such as prepare or node-1. Default: the failed one, or node-0."),
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=0, help="One process's own log, of every attempt.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="All of the step's pods.")] = False,
    earlier: Annotated[bool, typer.Option("--earlier", help="Earlier attempts too.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on, through restarts, until it ends.")
    ] = False,
) -> None:
    """Print a step's log."""
    from shunter.cli.logs import print_logs

    backend = chosen_backend(local, namespace)
    _clear_up_on_signals()
    print_logs(backend, name, step, rank, every=every, earlier=earlier, follow=follow)


def results(
    name: Name,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where they go.")],
    local: Local = False,
    namespace: Namespace = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the results that an earlier run left there.")
    ] = False,
    claim: Annotated[
        str | None, typer.Option(help="The shared PVC on which a deleted job left its directory.")
    ] = None,
) -> None:
    """Copy a job's results from its volume to this machine."""
    from shunter.cli.fetch import fetch_results, job_on_claim
    from shunter.client.deletion_guard import find_job

    backend = chosen_backend(local, namespace)
    _clear_up_on_signals()
    job = job_on_claim(backend, name, claim) if claim else find_job(backend, name)
    fetch_results(backend, job, folder, replace)


def ui(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="On loopback. Default: a free one.")
    ] = None,
    local: Local = False,
    namespace: Namespace = None,
) -> None:
    """Serve a page that shows the jobs, on the cluster and on this machine."""
    from shunter.backends.local.backend import LocalBackend
    from shunter.ui.server import serve

    first = chosen_backend(local, namespace)
    serve([first] if isinstance(first, LocalBackend) else [first, LocalBackend()], port)


def _clear_up_on_signals() -> None:
    """Or a pod would stay on the claim, and half a file on the disk."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
