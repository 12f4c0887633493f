"""Writes /workspace/output from what the trainer saved."""

import json
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from shunter.api.version import VERSION
from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import (
    TORCHTUNE_DIR,
    VENDOR_DIR,
    trained_at,
    training_summary,
)
from shunter_steps.core.checksums import check_weights
from shunter_steps.core.downloads import download_record, require_unchanged
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace, write_record
from shunter_steps.data.store import store_record
from shunter_steps.export.card import model_card
from shunter_steps.export.configs import (
    special_token_ids,
    write_config,
    write_generation_config,
    write_tokenizer,
)
from shunter_steps.export.precision import choose_dtype, is_new_model
from shunter_steps.export.weights import (
    MergedWeights,
    Weights,
    read_adapter,
    trained_tensors,
    write_adapter,
    write_weights,
)
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.layout import Layout
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.peft_adapter import Tensors

_NOT_CURVES = ("step", "epoch", "examples", "tokens", "target_tokens", "seconds", "synthetic")


def write_results(workspace: Workspace, settings: dict[str, Any] | None = None) -> None:
    """Write the results. The summary also gets `settings`, which the trainer may not have seen."""
    summary, written = training_summary(workspace.trained), workspace.summary
    if written.exists() and written.stat().st_mtime > trained_at(workspace.trained):
        log.info("The results are already in %s", workspace.output)
        return
    check_weights(workspace.trained)
    write_outputs(workspace, summary | {"settings": (settings or {}) | summary["settings"]})


def write_outputs(workspace: Workspace, of_training: Mapping[str, Any]) -> None:
    """Write the model, the curves and the summary, from verified weights."""
    summary: dict[str, Any] = {"shunter_version": VERSION}
    for source in (workspace.model, workspace.dataset):
        summary[source.name] = {k: v for k, v in download_record(source).items() if k != "files"}
    summary |= of_training
    if not summary.get("synthetic"):
        _write_weights(workspace, summary)
        _write_gguf(workspace, summary)
    with _atomic_directory(workspace.output / "tensorboard") as directory:
        _write_tensorboard(workspace.metrics, directory)
    write_record(workspace.summary, summary)
    of_what = " of a run on synthetic data" if summary.get("synthetic") else ""
    log.info("Wrote the results%s to %s", of_what, workspace.output)


def remove_answers(workspace: Workspace) -> None:
    """Take the held-out prompts and answers out of results that may be published."""
    summary = json.loads(workspace.summary.read_bytes()) if workspace.summary.exists() else {}
    if "shunter_version" not in summary:  # the job ran its own code
        return
    if "adapter" not in summary:  # an earlier job on this volume may have left one
        (workspace.output / "adapter/README.md").unlink(missing_ok=True)
    if summary.get("evaluation", {}).get("answers"):
        summary["evaluation"]["answers"] = []
        for name in ("model", "adapter") if "adapter" in summary else ("model",):
            card = model_card(summary, is_adapter=name == "adapter")
            (workspace.output / name / "README.md").write_text(card, encoding="utf-8")
        write_record(workspace.summary, summary)


def _write_weights(workspace: Workspace, summary: dict[str, Any]) -> None:
    adapter = read_adapter(workspace, summary["engine"]) if "adapter" in summary else {}
    weights = _model_weights(workspace, summary, adapter)
    summary["parameters"] = sum(map(math.prod, weights.shapes.values()))
    adapter_size = sum(tensor.numel() for tensor in adapter.values())
    summary["trained_parameters"] = adapter_size or summary["parameters"]

    dtype = choose_dtype(workspace, weights, summary)
    stop_tokens = store_record(workspace.prepared)["stop_tokens"]
    # With another model's tokenizer, the ids in the configs would be those of ordinary tokens.
    has_other_tokenizer = "tokenizer.path" in summary["settings"]
    source = workspace.root / "tokenizer" if has_other_tokenizer else workspace.model
    token_ids = special_token_ids(workspace.tokenizer) if has_other_tokenizer else {}
    # Separate directories: transformers would put the adapter on top of the merged weights.
    with ExitStack() as stack:  # neither appears before both are complete
        names = ["model", "adapter"] if adapter else ["model"]
        drafts = {n: stack.enter_context(_atomic_directory(workspace.output / n)) for n in names}
        if adapter:
            write_adapter(workspace, adapter, summary["adapter"], drafts["adapter"])
        base = _base_of(workspace, weights, summary)
        write_weights(weights, base, dtype, "rounding" in summary["export"], drafts["model"])
        for name, draft in drafts.items():
            write_tokenizer(workspace.tokenizer, source, draft)
            write_generation_config(workspace.model, stop_tokens, token_ids, draft)
            card = model_card(summary, is_adapter=name == "adapter")
            (draft / "README.md").write_text(card, encoding="utf-8")
        require_unchanged(workspace.model)
        require_unchanged(workspace.prepared)
        write_config(workspace.model, dtype, token_ids, drafts["model"])  # last: it marks a model
        workspace.summary.unlink(missing_ok=True)  # an earlier run's would mark a mix complete


def _base_of(
    workspace: Workspace, weights: Weights, summary: dict[str, Any]
) -> BaseWeights | Layout:
    if is_new_model(summary):
        return Layout.for_new_model(weights.shapes, Shape.of(stored_config(workspace.model)))
    return BaseWeights(workspace.model)


def _write_gguf(workspace: Workspace, summary: dict[str, Any]) -> None:
    settings, directory = summary["settings"], workspace.output / "gguf"
    shutil.rmtree(directory, ignore_errors=True)  # an earlier run's
    if "gguf" in settings.get("export.formats", []):
        from shunter_steps.export.gguf_file import write_gguf  # most jobs need no `gguf`

        kind = summary["export"]["gguf_type"] = settings.get("export.gguf_type", "f16")
        with _atomic_directory(directory) as draft:
            chats = summary["method"] != "pretrain"
            write_gguf(workspace.output / "model", kind, draft, chats=chats)


def _model_weights(workspace: Workspace, summary: dict[str, Any], adapter: Tensors) -> Weights:
    quantized = summary["method"].startswith("q")
    if summary["engine"] == TorchtuneSpec.name and (quantized or not adapter):
        return BaseWeights(workspace.trained / TORCHTUNE_DIR)
    if adapter:
        return MergedWeights(workspace, adapter, summary["adapter"], quantized)
    if (workspace.trained / VENDOR_DIR).exists():
        return BaseWeights(workspace.trained / VENDOR_DIR)
    return trained_tensors(workspace.trained)


@contextmanager
def _atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a draft that replaces the directory on success."""
    draft = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        shutil.rmtree(directory, ignore_errors=True)
        draft.rename(directory)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_tensorboard(metrics: Path, directory: Path) -> None:
    """Convert metrics.jsonl to TensorBoard events."""
    writer = EventFileWriter(str(directory), max_queue_size=1000)
    wall_time = time.time()
    with metrics.open() as lines:
        for step in map(json.loads, lines):
            wall_time += step["seconds"]
            group = "synthetic/" if step.get("synthetic") else ""
            event = Event(wall_time=wall_time, step=step["step"])
            for tag, value in step.items():
                if tag not in _NOT_CURVES:
                    event.summary.value.add(tag=group + tag, simple_value=value)
            writer.add_event(event)
    writer.close()
