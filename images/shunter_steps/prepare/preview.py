"""Implements `shunter data`: tokenizes a dataset and prints what would be trained on.

Usage: python -m shunter_steps.prepare.preview DATA MODEL [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from shunter.api.uris import FileUri, parse_uri
from shunter.protocol.logs import parse_progress
from shunter.training.engines.base import check_room_for_prompt
from shunter.training.objectives import parse_settings
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.cache import Cache
from shunter_steps.core.step import StepError, log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.composition import describe_corpus, describe_examples
from shunter_steps.data.corpus import prepare_corpus
from shunter_steps.data.preparation import Preparation, report
from shunter_steps.data.store import open_examples, open_store
from shunter_steps.prepare.adapter import merge_adapter
from shunter_steps.storage.download import download
from shunter_steps.storage.model_source import ADAPTER_CONFIG, download_model
from shunter_steps.trainer.objectives import OBJECTIVES


def preview(data: str, model: str, entries: list[str]) -> None:
    settings = parse_settings(entries, "settings")
    log.addFilter(lambda record: not parse_progress(record.getMessage()))
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch))
        tokenizer = _tokenizer_of(model, workspace)
        if not (tokenizer / "config.json").is_file():
            raise StepError("--model has no config.json; give the URI of the model's directory")
        shape = Shape.of(json.loads((tokenizer / "config.json").read_bytes()))
        if settings.reads_corpus and not settings.synthetic:
            _preview_corpus(data, settings, shape, workspace)
            return
        check_room_for_prompt(settings, shape)
        dataset = _dataset_at(data, workspace)
        directory, only = (dataset.parent, dataset) if dataset.is_file() else (dataset, None)
        encoder = OBJECTIVES[settings.objective].encode
        preparation = Preparation(directory, tokenizer, shape, settings, only, encoder=encoder)
        preparation.write(workspace.prepared)
        store = open_examples(workspace.prepared, settings)
        log.info("%s", report(store.record, describe_examples(store, settings)))
        OBJECTIVES[settings.objective](workspace, settings, shape).check()


def _preview_corpus(uri: str, settings: Settings, shape: Shape, workspace: Workspace) -> None:
    prepare_corpus(uri, workspace, settings.model_copy(update={"token_cache": None}), shape, None)
    store = open_store(workspace.prepared, settings, shape)
    log.info("%s", "\n".join(describe_corpus(store, settings)))


def _tokenizer_of(model: str, workspace: Workspace) -> Path:
    uri, others = parse_uri(model, "--model"), (ADAPTER_CONFIG, "model/config.json")
    if isinstance(uri, FileUri) and not any((uri.path / name).is_file() for name in others):
        workspace.model.symlink_to(_existing(uri.path))
        return workspace.model
    download_model(model, "tokenizer", workspace.model, Cache.from_environment(workspace))
    merge_adapter(workspace.model)
    return workspace.model


def _dataset_at(text: str, workspace: Workspace) -> Path:
    if not isinstance(uri := parse_uri(text, "FILE"), FileUri):
        download(text, "dataset", workspace.dataset, Cache.from_environment(workspace))
        return workspace.dataset
    return _existing(uri.path)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise StepError(f"{path} does not exist; check the path")
    return path


if __name__ == "__main__":
    run_step(lambda: preview(sys.argv[1], sys.argv[2], sys.argv[3:]))
