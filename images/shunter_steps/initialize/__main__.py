"""python -m shunter_steps.initialize dataset|model [FOLDER], with the address in STORAGE_URI."""

import argparse
import os
from pathlib import Path

from shunter.api.names import FETCH_VARIABLE
from shunter_steps.core.cache import Cache
from shunter_steps.core.cache_use import cache_use
from shunter_steps.core.downloads import staging
from shunter_steps.core.step import log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.download import download


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["dataset", "model"])
    parser.add_argument("folder", nargs="?", type=Path)
    arguments = parser.parse_args()
    workspace = Workspace.from_environment()
    folder = arguments.folder or workspace.root / arguments.kind
    address = os.environ.get("STORAGE_URI", "").strip()
    wanted = os.environ.get(FETCH_VARIABLE, arguments.kind)
    if wanted == "nothing":
        log.info("Nothing to fetch: pre-training reads no more of its data than it needs")
    elif wanted.startswith("{"):
        with staging(folder, ["config.json"], {"address": address}) as stage:
            (stage / "config.json").write_text(wanted)
        log.info("Nothing to fetch: Shunter knows the sizes of %s", address)
    else:
        with cache_use.reported():
            cache_use.was_hit = download(address, wanted, folder, Cache.from_environment(workspace))


if __name__ == "__main__":
    run_step(main)
