"""The commands and their flags. Each imports its code when it runs, so that start-up is fast."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from shunter.api.errors import BackendError, InvalidInput
from shunter.api.redaction import redact_text
from shunter.api.version import VERSION
from shunter.backends.registry import has_cluster, open_backend
from shunter.cli.output import (
    Format,
    complain,
    escape_unencodable_output,
    exit_on_signals,
    print_manifest,
    print_table,
    say,
)
from shunter.training.hardware import DEVICES

if TYPE_CHECKING:
    from shunter.backends.base import Backend

Files = Annotated[list[Path], typer.Argument(help="A TrainJob and, optionally, its runtime.")]
Name = Annotated[str, typer.Argument(help="The job's name.")]
Local = Annotated[bool, typer.Option("--local", help="Use this machine, not the cluster.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="The namespace on the cluster.")
]
Output = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Copy a local run's results here.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before deleting results.")]
Form = Annotated[Format | None, typer.Option("--output", "-o", help="Print the objects.")]


def chosen_backend(local: bool, namespace: str | None, default: str | None = None) -> "Backend":
    if not local and has_cluster():
        return open_backend("cluster", namespace=namespace or default)
    if namespace:
        raise InvalidInput("--namespace", "is for a cluster; drop --local, or set KUBECONFIG")
    return open_backend("local")


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"shunter {VERSION}")
        raise typer.Exit


@app.callback()
def shunter(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train language models from one TrainJob.

    Commands use the cluster if a kubeconfig exists, and this machine otherwise. The exit status is
    0 when done, 1 when the job failed and 2 when the input was refused.
    """


@app.command()
def plan(
    files: Files,
    form: Form = None,
    device: Annotated[
        str | None,
        typer.Option(help=f"Check the fit on cpu, {', '.join(DEVICES)} or a size like 48Gi."),
    ] = None,
    model_config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The config.json of a model that is not shipped."),
    ] = None,
) -> None:
    """Check a job, and show its steps and estimated memory. Needs no cluster."""
    from shunter.cli.plan import show_plan

    show_plan(files, form, device, model_config)


@app.command()
def data(
    file: Annotated[str, typer.Argument(help="A data file or directory, or its URI.")],
    model: Annotated[str, typer.Option(metavar="URI", help="The model whose tokenizer to use.")],
    settings: Annotated[list[str] | None, typer.Argument(help="key=value, as in a job.")] = None,
) -> None:
    """Show how a job would read a dataset. Fetches no weights."""
    from shunter.cli.steps import report_data

    report_data(file, model, settings or [])


@app.command()
def run(
    files: Files,
    local: Local = False,
    namespace: Namespace = None,
    output: Output = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace an earlier job of this name.")
    ] = False,
) -> None:
    """Start a job and follow it to its end."""
    from shunter.api.documents import read_job_files
    from shunter.backends.base import Submission
    from shunter.cli.run import run_job

    given = read_job_files(files)
    metadata = given.job.metadata
    written = metadata.namespace if "namespace" in metadata.model_fields_set else None
    if written and namespace and written != namespace:
        raise InvalidInput("metadata.namespace", f'is "{written}", not "{namespace}"; drop one')
    submission = Submission(given.job, given.runtimes, directory=given.directory)
    backend = chosen_backend(local, namespace, written)
    raise typer.Exit(run_job(backend, submission, output, replace))


@app.command("list")
def list_jobs(local: Local = False, namespace: Namespace = None, form: Form = None) -> None:
    """List the jobs, and the deleted ones whose results or checkpoints were kept."""
    from shunter.cli.status import print_jobs

    print_jobs(chosen_backend(local, namespace), form)


@app.command()
def status(
    name: Name, local: Local = False, namespace: Namespace = None, form: Form = None
) -> None:
    """Show what a job is doing, or how it ended."""
    from shunter.cli.status import print_status

    backend = chosen_backend(local, namespace)
    job = backend.find(name)
    print_manifest(job.body, form) if form else print_status(backend, job)


@app.command()
def logs(
    name: Name,
    local: Local = False,
    namespace: Namespace = None,
    step: Annotated[
        str | None,
        typer.Option(help="Such as prepare or node-1. Default: the failed one, or node-0."),
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=0, help="One rank's log, across all attempts.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="All of the step's pods.")] = False,
    earlier: Annotated[bool, typer.Option("--earlier", help="Earlier attempts too.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Follow through restarts until it ends.")
    ] = False,
) -> None:
    """Print a step's log."""
    from shunter.cli.logs import print_logs

    backend = chosen_backend(local, namespace)
    exit_on_signals()
    print_logs(backend, name, step, rank, every=every, earlier=earlier, follow=follow)


@app.command()
def results(
    name: Name,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The destination.")],
    local: Local = False,
    namespace: Namespace = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the results that an earlier run left there.")
    ] = False,
    pvc: Annotated[
        str | None,
        typer.Option("--claim", help="The shared PVC on which a deleted job left its directory."),
    ] = None,
) -> None:
    """Copy a job's results from its volume to this machine."""
    from shunter.cli.results import fetch_results, job_on_pvc

    backend = chosen_backend(local, namespace)
    exit_on_signals()
    job = job_on_pvc(backend, name, pvc) if pvc else backend.find(name)
    fetch_results(backend, job, directory, replace)


@app.command()
def ui(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The loopback port. Default: a free one.")
    ] = None,
    local: Local = False,
    namespace: Namespace = None,
) -> None:
    """Serve a web page that shows the jobs on the cluster and on this machine."""
    from shunter.ui.server import serve

    first = chosen_backend(local, namespace)
    exit_on_signals(0)
    serve([first] if first.name == "local" else [first, open_backend("local")], port)


@app.command()
def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A directory of results or a model, or a URI.")
    ],
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="A second model, to answer beside it.")
    ] = None,
    system: Annotated[str, typer.Option(help="A system prompt.", show_default=False)] = "",
    max_tokens: Annotated[int, typer.Option(min=1, help="The length limit of each answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="At 0, the likeliest token.")] = 0,
    plain: Annotated[
        bool, typer.Option("--plain", help="Continue the text, even with a chat template.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that an adapter was trained on.")
    ] = None,
) -> None:
    """Try a model, or two side by side. Each line that you type or pipe in gets an answer."""
    from shunter.cli.steps import start_chat

    models = [model, other] if other else [model]
    start_chat(models, base, [system, max_tokens, temperature, "plain" if plain else ""])


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Directories or URIs, and key=value as in a job."),
    ],
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="A data file or directory, or its URI.")
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only this many examples.")] = None,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="The length limit of each answer. At 0, none is generated.")
    ] = 256,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that an adapter was trained on.")
    ] = None,
    form: Form = None,
) -> None:
    """Compare models on this machine, by their loss and their answers."""
    from shunter.cli.steps import evaluate_models

    evaluate_models(models, data, tasks, base, {"limit": limit, "max_tokens": max_tokens}, form)


@app.command()
def suspend(name: Name, local: Local = False, namespace: Namespace = None) -> None:
    """Save a checkpoint, and stop the job's running steps until it is resumed."""
    from shunter.client.resumption import set_suspended

    set_suspended(chosen_backend(local, namespace), name, True)
    say(f"Suspended {name}")


@app.command()
def resume(
    name: Name,
    settings: Annotated[
        list[str] | None, typer.Argument(help="key=value, to change for a job that has ended.")
    ] = None,
    local: Local = False,
    namespace: Namespace = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Resume with this many nodes.")] = None,
    output: Output = None,
    to: Annotated[
        str | None, typer.Option(metavar="URI", help="Export here, not to shunter/export-to.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the results that the job delivered.")
    ] = False,
) -> None:
    """Resume a job from its last checkpoint, or give a complete one more steps."""
    from shunter.cli.run import resume_job

    backend = chosen_backend(local, namespace)
    raise typer.Exit(resume_job(backend, name, settings or [], nodes, output, to, replace))


@app.command()
def export(
    name: Name,
    local: Local = False,
    namespace: Namespace = None,
    to: Annotated[
        str | None, typer.Option(metavar="URI", help="Default: the job's shunter/export-to.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace another job's results there.")
    ] = False,
    step: Annotated[
        str | None, typer.Option(metavar="N|best", help="Export this kept checkpoint instead.")
    ] = None,
) -> None:
    """Upload a finished job's results or one of its checkpoints, or retry a failed upload."""
    from shunter.cli.results import export_again

    export_again(chosen_backend(local, namespace), name, to, replace, step)


@app.command()
def delete(
    name: Name,
    local: Local = False,
    namespace: Namespace = None,
    yes: Yes = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep its PVC, with any results or checkpoints.")
    ] = False,
) -> None:
    """Stop a job and delete it with its PVC. Asks first if the results exist only there."""
    from shunter.cli.delete import delete_command

    delete_command(chosen_backend(local, namespace), name, agreed=yes, keep=keep)


@app.command()
def cache(
    action: Annotated[Literal["list", "prune"], typer.Argument()] = "list",
    local: Local = False,
    namespace: Namespace = None,
    pvc: Annotated[
        str | None,
        typer.Option("--claim", help="On a cluster, the shared PVC. Default: initializer."),
    ] = None,
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", min=0, help="Prune only what has been idle this long.")
    ] = 0,
    yes: Yes = False,
) -> None:
    """List or prune the cached downloads and tokens, and what deleted jobs left."""
    from shunter.cli.delete import list_cache, prune_cache

    backend = chosen_backend(local, namespace)
    if action == "prune":
        prune_cache(backend, pvc, older_than, yes)
    else:
        list_cache(backend, pvc)


@app.command()
def runtimes(local: Local = False, namespace: Namespace = None) -> None:
    """List the runtimes."""
    from shunter.client.views import runtime_view

    views = map(runtime_view, chosen_backend(local, namespace).runtimes())
    rows = [(v.name, v.trainer and v.trainer.framework, v.pretrained_model or "-") for v in views]
    print_table([("NAME", "FRAMEWORK", "DEFAULT MODEL"), *rows])


@app.command()
def doctor(
    namespace: Namespace = None,
    run: Annotated[
        bool, typer.Option("--run", help="Also send a tiny job through two nodes.")
    ] = False,
    storage_class: Annotated[
        str | None, typer.Option(metavar="NAME", help="A ReadWriteMany class for that job.")
    ] = None,
    timeout: Annotated[int, typer.Option(metavar="SECONDS", min=1, help="For that job.")] = 900,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a support bundle, as a zip file.")
    ] = None,
) -> None:
    """Check a cluster and Shunter's install, and name each fix."""
    from shunter.cli.doctor import doctor

    if not has_cluster():
        raise InvalidInput("", "there is no kubeconfig, so no cluster to check; set KUBECONFIG")
    raise typer.Exit(doctor(namespace, run, storage_class, timeout, report))


def main() -> None:
    escape_unencodable_output()
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # it would log each retry
    try:
        app(prog_name="shunter")
    except (InvalidInput, BackendError, OSError) as error:
        complain(f"error: {redact_text(str(error))}")
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
