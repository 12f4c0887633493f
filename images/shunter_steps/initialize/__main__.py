"""python -m shunter_steps.initialize dataset|model [FOLDER], with the address in STORAGE_URI."""

import argparse
import os
from pathlib import Path

from shunter.api.addresses import Address, HubAddress, S3Address, parse_address
from shunter_steps.initialize.certificates import shared_ca_bundle
from shunter_steps.initialize.download import download
from shunter_steps.initialize.files import FileSource
from shunter_steps.initialize.source import Source
from shunter_steps.step import run_step
from shunter_steps.workspace import Workspace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["dataset", "model"])
    parser.add_argument("folder", nargs="?", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder or Workspace.from_environment().root / arguments.kind
    text = os.environ.get("STORAGE_URI", "").strip()
    address = parse_address(text, f"spec.initializer.{arguments.kind}.storageUri")
    with shared_ca_bundle():
        download(_source(address, arguments.kind, folder), text, arguments.kind, folder)


def _source(address: Address, kind: str, folder: Path) -> Source:
    # Each client takes a while to import, and the Hub's reads its settings as it does.
    if isinstance(address, HubAddress):
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from shunter_steps.initialize.hub import HubSource

        return HubSource(address, kind)
    if isinstance(address, S3Address):
        from shunter_steps.initialize.s3 import S3Source

        return S3Source(address)
    return FileSource(address, folder)


if __name__ == "__main__":
    run_step(main)
