"""The initializer step, which downloads the dataset or the model that STORAGE_URI names."""

import argparse
import os
from pathlib import Path

from shunter.api.names import FETCH_VARIABLE, SOURCE_VARIABLE
from shunter.api.uris import JobUri, parse_model_uri
from shunter_steps.core.cache import Cache, cache_use
from shunter_steps.core.downloads import amend_download_record, staging
from shunter_steps.core.step import StepError, log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.download import download
from shunter_steps.storage.model_source import download_model


def copy_from_job(name: str, kind: str, directory: Path) -> None:
    """Copy an earlier job's model, since that job may be deleted while this one trains."""
    uri = f"{os.environ[SOURCE_VARIABLE]}/model"
    if not Path(uri.removeprefix("file://"), "config.json").is_file():
        problem = f'job "{name}" left no model in /workspace/output/model'
        raise StepError(f"{problem}; name a job that trained one")
    download_model(uri, kind, directory, None)  # no cache: every job's model has this same path
    amend_download_record(directory, {"address": f"job://{name}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["dataset", "model"])
    parser.add_argument("directory", nargs="?", type=Path)
    arguments = parser.parse_args()
    workspace = Workspace.from_environment()
    directory = arguments.directory or workspace.root / arguments.kind
    uri = os.environ.get("STORAGE_URI", "").strip()
    wanted = os.environ.get(FETCH_VARIABLE, arguments.kind)
    if wanted == "nothing":
        log.info("Nothing to download: pre-training reads its data as it needs it")
    elif wanted.startswith("{"):
        with staging(directory, ["config.json"], {"address": uri}) as stage:
            (stage / "config.json").write_text(wanted)
        log.info("Nothing to download: Shunter includes the config of %s", uri)
    elif arguments.kind == "model" and isinstance(
        job := parse_model_uri(uri, "STORAGE_URI"), JobUri
    ):
        copy_from_job(job.name, wanted, directory)
    else:
        fetch = download_model if arguments.kind == "model" else download
        cache_use.was_hit = fetch(uri, wanted, directory, Cache.from_environment(workspace))
        cache_use.report()


if __name__ == "__main__":
    run_step(main)
