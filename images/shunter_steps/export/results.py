"""Writes /workspace/output from what the trainer saved."""

import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from shunter.api.version import VERSION
from shunter.training.engines.torchtune import TorchtuneSpec
from shunter_steps.checkpoint.trained_weights import (
    TORCHTUNES_FOLDER,
    VENDORS_FOLDER,
    trained_at,
    training_summary,
)
from shunter_steps.core.checksums import check_weights
from shunter_steps.core.downloads import download_record, require_unchanged
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace, write_record
from shunter_steps.data.store import store_record
from shunter_steps.export.adapter import MergedWeights, Tensors, read_adapter
from shunter_steps.export.card import model_card
from shunter_steps.export.configs import write_config, write_generation_config
from shunter_steps.export.tensorboard import write_tensorboard
from shunter_steps.export.tokenizer import special_token_ids, write_tokenizer
from shunter_steps.export.weights import DTYPES, Weights, write_adapter, write_weights
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.tensor_files import Shards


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
    check_weights(workspace.trained)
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

    dtype, stop_tokens = DTYPES[summary["dtype"]], store_record(workspace.prepared)["stop_tokens"]
    # With another model's tokenizer, the ids in the configs would be those of ordinary tokens.
    is_foreign = "tokenizer.path" in summary["settings"]
    source = workspace.root / "tokenizer" if is_foreign else workspace.model
    token_ids = special_token_ids(workspace.tokenizer) if is_foreign else {}
    # Never in one folder: transformers would put the adapter on top of the merged weights.
    with ExitStack() as stack:  # neither appears before both are whole
        names = ["model", "adapter"] if adapter else ["model"]
        drafts = {n: stack.enter_context(_whole_folder(workspace.output / n)) for n in names}
        if adapter:
            write_adapter(workspace, adapter, summary["adapter"], drafts["adapter"])
        write_weights(weights, dtype, drafts["model"])
        for name, draft in drafts.items():
            write_tokenizer(workspace.tokenizer, source, draft)
            write_generation_config(workspace.model, stop_tokens, token_ids, draft)
            card = model_card(summary, is_adapter=name == "adapter")
            (draft / "README.md").write_text(card, encoding="utf-8")
        require_unchanged(workspace.model)
        require_unchanged(workspace.prepared)
        write_config(workspace.model, dtype, token_ids, drafts["model"])  # last: it makes a model
        workspace.summary.unlink(missing_ok=True)  # an earlier run's would vouch for a mix


def _sources(workspace: Workspace) -> dict[str, Any]:
    return {
        folder.name: {
            key: value for key, value in download_record(folder).items() if key != "files"
        }
        for folder in (workspace.model, workspace.dataset)
    }


def _whole_model(workspace: Workspace, summary: dict[str, Any], adapter: Tensors) -> Weights:
    quantized = summary["method"].startswith("q")
    if summary["engine"] == TorchtuneSpec.name and (quantized or not adapter):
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
    try:
        yield draft
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
