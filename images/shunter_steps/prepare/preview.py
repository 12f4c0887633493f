"""python -m shunter_steps.prepare.preview DATA MODEL [key=value ...], for `shunter data`."""

import json
import logging
import sys
import tempfile
from pathlib import Path

from shunter.api.addresses import FileAddress, parse_address
from shunter.api.log_lines import parse_progress
from shunter.api.settings import parse_settings
from shunter.api.shape import Shape
from shunter_steps.initialize.download import download
from shunter_steps.prepare.preparation import Preparation, report
from shunter_steps.shared_cache import Cache
from shunter_steps.step import StepError, log, run_step
from shunter_steps.token_store import TokenStore
from shunter_steps.workspace import Workspace


def preview(data: str, model: str, entries: list[str]) -> None:
    settings = parse_settings(entries, "settings")
    log.addFilter(_is_no_progress)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch))
        dataset = _fetched(data, "dataset", workspace)
        tokenizer = _fetched(model, "tokenizer", workspace)
        if not (tokenizer / "config.json").is_file():
            raise StepError("--model has no config.json; give the address of the model's folder")
        shape = Shape.of(json.loads((tokenizer / "config.json").read_bytes()))
        folder, only = (dataset.parent, dataset) if dataset.is_file() else (dataset, None)
        Preparation(folder, tokenizer, shape, settings, only).write(workspace.prepared)
        log.info("%s", report(TokenStore(workspace.prepared).record))


def _fetched(text: str, kind: str, workspace: Workspace) -> Path:
    address = parse_address(text, "--model" if kind == "tokenizer" else "FILE")
    if not isinstance(address, FileAddress):
        download(text, kind, workspace.root / kind, Cache.from_environment(workspace))
        return workspace.root / kind
    if not address.path.exists():
        raise StepError(f"{address.path} does not exist; check the path")
    return address.path


def _is_no_progress(record: logging.LogRecord) -> bool:
    return not parse_progress(record.getMessage())


if __name__ == "__main__":
    run_step(lambda: preview(sys.argv[1], sys.argv[2], sys.argv[3:]))
