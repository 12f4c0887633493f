"""The commands and their flags. Each imports its own work, so that none waits for another's."""

import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shunter.api.errors import BackendError, InvalidInput
from shunter.api.redaction import redact_text
from shunter.api.version import VERSION
from shunter.cli import watching
from shunter.cli.chat import chat
from shunter.cli.flags import Files, Form, Local, Name, Namespace, Output, Yes, chosen_backend
from shunter.cli.output import complain, escape_unencodable_output, print_table, say
from shunter.training.hardware import DEVICES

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
    """Check a job, and show what it would get and need. Needs no cluster."""
    from shunter.cli.plan import show_plan

    show_plan(files, form, device, model_config)


@app.command()
def data(
    file: Annotated[str, typer.Argument(help="A data file or folder, or its address.")],
    model: Annotated[str, typer.Option(metavar="ADDRESS", help="Whose tokenizer to use.")],
    settings: Annotated[list[str] | None, typer.Argument(help="key=value, as in a job.")] = None,
) -> None:
    """Show how a job would read a dataset. Fetches no weights."""
    from shunter.cli.data import report_data

    report_data(file, model, settings or [])


@app.command()
def run(
    files: Files,
    local: Local = False,
    namespace: Namespace = None,
    output: Output = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of an earlier job of this name.")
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
    submission = Submission(given.job, given.runtimes, folder=given.folder)
    raise typer.Exit(
        run_job(chosen_backend(local, namespace, written), submission, output, replace)
    )


app.command("list")(watching.list_jobs)
app.command()(watching.status)
app.command()(watching.logs)
app.command()(watching.ui)
app.command()(watching.results)
app.command()(chat)


@app.command()
def suspend(name: Name, local: Local = False, namespace: Namespace = None) -> None:
    """Save a checkpoint, and stop the job's running steps until it is resumed."""
    from shunter.client.trainer_client import set_suspended

    set_suspended(chosen_backend(local, namespace), name, True)
    say(f"Suspended {name}")


@app.command()
def resume(
    name: Name,
    settings: Annotated[
        list[str] | None, typer.Argument(help="key=value, to change for a failed job.")
    ] = None,
    local: Local = False,
    namespace: Namespace = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Go on with this many nodes.")] = None,
    output: Output = None,
) -> None:
    """Let a suspended, interrupted or failed job go on from its last checkpoint."""
    from shunter.cli.resume import resume_job

    raise typer.Exit(
        resume_job(chosen_backend(local, namespace), name, settings or [], nodes, output)
    )


@app.command()
def export(
    name: Name,
    local: Local = False,
    namespace: Namespace = None,
    to: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Default: the job's shunter/export-to.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace another job's results there.")
    ] = False,
) -> None:
    """Send a finished job's results somewhere, or try again after a failed upload."""
    from shunter.cli.results import export_again

    export_again(chosen_backend(local, namespace), name, to, replace)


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
    """Stop a job and delete it with its PVC. Asks first if that has the only copy of its work."""
    from shunter.cli.delete import delete_command

    delete_command(chosen_backend(local, namespace), name, agreed=yes, keep=keep)


class CacheAction(StrEnum):
    LIST = "list"
    PRUNE = "prune"


@app.command()
def cache(
    action: Annotated[CacheAction, typer.Argument()] = CacheAction.LIST,
    local: Local = False,
    namespace: Namespace = None,
    claim: Annotated[
        str | None, typer.Option(help="On a cluster, the shared claim. Default: initializer.")
    ] = None,
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", min=0, help="Prune only what has been idle this long.")
    ] = 0,
    yes: Yes = False,
) -> None:
    """List or prune the cached downloads and tokens, and what deleted jobs left."""
    from shunter.cli.cache import list_cache, prune_cache

    backend = chosen_backend(local, namespace)
    if action is CacheAction.PRUNE:
        prune_cache(backend, claim, older_than, yes)
    else:
        list_cache(backend, claim)


@app.command()
def runtimes(local: Local = False, namespace: Namespace = None) -> None:
    """List the runtimes."""
    from shunter.client.views import runtime_view

    views = map(runtime_view, chosen_backend(local, namespace).runtimes())
    rows = [(v.name, v.trainer and v.trainer.framework, v.pretrained_model or "-") for v in views]
    print_table([("NAME", "FRAMEWORK", "DEFAULT MODEL"), *rows])


def main() -> None:
    escape_unencodable_output()
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # it would log each retry
    try:
        app(prog_name="shunter")
    except (InvalidInput, BackendError, OSError) as error:
        complain(f"error: {redact_text(str(error))}")
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
