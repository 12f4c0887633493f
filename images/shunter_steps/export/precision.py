"""Chooses the dtype of `model/`: the base model's, unless that would round the training away."""

import math
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shunter.training.gguf import BYTES_PER_WEIGHT
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace
from shunter_steps.export.weights import Weights
from shunter_steps.models.base_weights import BaseWeights, is_fine_tuned
from shunter_steps.models.rounding import MIN_KEPT, kept_share

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "bfloat16"}
_LAYER = re.compile(r"layers\.(\d+)\.")
_STORED = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def is_new_model(summary: Mapping[str, Any]) -> bool:
    """True if the run started from random weights."""
    init = summary["settings"].get("model.init")
    return bool(summary["method"] == "pretrain" and init != "checkpoint")


def choose_dtype(workspace: Workspace, weights: Weights, summary: dict[str, Any]) -> str:
    """Return torch's name for the dtype, and record the choice in the summary."""
    settings, computed_in = summary["settings"], DTYPES[summary["dtype"]]
    asked = DTYPES.get(settings.get("export.dtype") or settings.get("dtype"))
    if is_new_model(summary):
        summary["export"] = {"dtype": asked or computed_in}
        return asked or computed_in

    base, names = BaseWeights(workspace.model), _sample(weights.shapes)
    stored = {name: base.stored_name([name], weights.shapes[name]) for name in names}
    # A merged adapter leaves in fp32 only the matrices whose change needs that.
    matrices = (name for name, _ in _layers_of_matrices(base.shapes))
    kinds = {_STORED.get(base.read(name, slice(1)).dtype, "float32") for name in matrices}
    own = kinds.pop() if len(kinds) == 1 else "float32"
    may_widen = not asked and _has_room_for_fp32(workspace, weights, settings)
    # `prepare` has checked the room for the dtype that the run computed in.
    dtype = asked or (own if own != "float32" or may_widen else computed_in)
    record = summary["export"] = {}
    # Without an adapter, a run that computed in this dtype has always seen the rounded weights.
    if dtype != "float32" and ("adapter" in summary or dtype != computed_in):
        pairs = ((base.read(stored[name]), weights.read_many([name])[name]) for name in names)
        kept = kept_share(pairs, getattr(torch, dtype))
        record[f"update_kept_in_{dtype}"] = round(kept, 4)
        problem = f"The nearest {dtype} values keep only {kept:.0%} of what training changed"
        if kept < MIN_KEPT and may_widen:
            log.info("%s, so model/ is in float32", problem)
            dtype = "float32"
        elif kept < MIN_KEPT or (own == "float32" and is_fine_tuned(workspace.model)):
            log.info("So that training is not rounded away, model/ is rounded stochastically")
            record["rounding"] = "stochastic"
    record["dtype"] = dtype
    return dtype


def _sample(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The matrices of the first, the middle and the last layer."""
    layers = dict(_layers_of_matrices(shapes))
    last = max(layers.values())
    return [name for name, layer in layers.items() if layer in (0, last // 2, last)]


def _layers_of_matrices(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, int]]:
    for name, shape in shapes.items():
        if len(shape) == 2 and (found := _LAYER.search(name)):
            yield name, int(found[1])


def _has_room_for_fp32(workspace: Workspace, weights: Weights, settings: Mapping[str, Any]) -> bool:
    has_gguf = "gguf" in settings.get("export.formats", [])
    width = 4 + has_gguf * BYTES_PER_WEIGHT[settings.get("export.gguf_type", "f16")]
    parameters: int = sum(map(math.prod, weights.shapes.values()))
    return bool(1.05 * width * parameters < shutil.disk_usage(workspace.root).free)
