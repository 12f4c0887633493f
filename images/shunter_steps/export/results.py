"""Writes /workspace/output from what the trainer saved."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shunter.api.layout import Engine
from shunter.api.version import VERSION
from shunter_steps.base_weights import BaseWeights
from shunter_steps.download_folder import download_record
from shunter_steps.export.adapter import MergedWeights, Tensors, read_adapter
from shunter_steps.export.card import model_card
from shunter_steps.export.tensorboard import write_tensorboard
from shunter_steps.export.weights import (
    Weights,
    write_adapter,
    write_generation_config,
    write_model,
)
from shunter_steps.step import log
from shunter_steps.tensor_files import Shards
from shunter_steps.token_store import store_record
from shunter_steps.trained_weights import (
    TORCHTUNES_FOLDER,
    VENDORS_FOLDER,
    trained_at,
    training_summary,
)
from shunter_steps.workspace import Workspace, write_record


def write_results(workspace: Workspace, settings: dict[str, Any] | None = None) -> None:
    """`settings` add those to the summary that the trainer never saw."""
    summary = {
        "shunter_version": VERSION,
        **_sources(workspace),
        **training_summary(workspace.trained),
    }
    if workspace.summary.exists() and workspace.summary.stat().st_mtime > trained_at(
        workspace.trained
    ):
        log.info("The results are in %s already", workspace.output)
        return
    summary["settings"] = (settings or {}) | summary["settings"]
    if not summary.get("synthetic"):
        _write_weights(workspace, summary)
    with _whole_folder(workspace.output / "tensorboard") as folder:
        write_tensorboard(workspace.metrics, folder)
    write_record(workspace.summary, summary)
    of_what = " of a run on synthetic data" if summary.get("synthetic") else ""
    log.info("Wrote the results%s to %s", of_what, workspace.output)


def _write_weights(workspace: Workspace, summary: dict[str, Any]) -> None:
    adapter = read_adapter(workspace, summary["engine"]) if "adapter" in summary else {}
    weights = _whole_model(workspace, summary, adapter)
    summary["parameters"] = sum(map(math.prod, weights.shapes.values()))
    adapter_size = sum(tensor.numel() for tensor in adapter.values())
    summary["trained_parameters"] = adapter_size or summary["parameters"]

    # Never in one folder: transformers would put the adapter on top of the merged weights.
    if adapter:
        with _whole_folder(workspace.output / "adapter") as folder:
            write_adapter(workspace, adapter, summary["adapter"], folder)
            _add_tokenizer_and_card(workspace, model_card(summary, is_adapter=True), folder)
    with _whole_folder(workspace.output / "model") as folder:
        write_model(workspace, weights, summary["dtype"], folder)
        stop_tokens = store_record(workspace.prepared)["stop_tokens"]
        write_generation_config(workspace, stop_tokens, folder)
        _add_tokenizer_and_card(workspace, model_card(summary, is_adapter=False), folder)


def _sources(workspace: Workspace) -> dict[str, Any]:
    return {
        folder.name: {
            key: value for key, value in download_record(folder).items() if key != "files"
        }
        for folder in (workspace.model, workspace.dataset)
    }


def _whole_model(workspace: Workspace, summary: dict[str, Any], adapter: Tensors) -> Weights:
    quantized = summary["method"].startswith("q")
    if summary["engine"] == Engine.TORCHTUNE and (quantized or not adapter):
        return BaseWeights(workspace.trained / TORCHTUNES_FOLDER)
    if adapter:
        return MergedWeights(workspace, adapter, summary["adapter"], quantized)
    if (workspace.trained / VENDORS_FOLDER).exists():
        return BaseWeights(workspace.trained / VENDORS_FOLDER)
    return Shards(workspace.trained)


@contextmanager
def _whole_folder(folder: Path) -> Iterator[Path]:
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def _add_tokenizer_and_card(workspace: Workspace, card: str, folder: Path) -> None:
    # Without their modes: in the cache they are read-only.
    shutil.copytree(workspace.tokenizer, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (folder / "README.md").write_text(card, encoding="utf-8")
