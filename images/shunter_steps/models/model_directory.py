"""A model's configs and output layer. torch is loaded only for weights in PyTorch's own format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shunter.training.families import is_tied, text_config
from shunter.training.model_files import EMBEDDINGS, HEAD, read_config, stored_tensors
from shunter_steps.core.step import StepError

_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def stored_config(directory: Path) -> dict[str, Any]:
    """config.json, untied if the weights hold an output layer with values of its own."""
    if not (directory / "config.json").exists():
        raise StepError("the model has no config.json; give the URI of the model's directory")
    config = read_config(directory / "config.json")
    if is_tied(config) and _is_in_torch_format(directory):
        from shunter_steps.models.base_weights import BaseWeights

        weights = BaseWeights(directory)
        has_both = {EMBEDDINGS, HEAD} <= weights.shapes.keys()
        if has_both and not weights.read(EMBEDDINGS).equal(weights.read(HEAD)):
            config["tie_word_embeddings"] = False
    return config


def generation_config(directory: Path) -> dict[str, Any]:
    """generation_config.json, over the token ids of config.json."""
    model = text_config(json.loads((directory / "config.json").read_bytes()))
    config = {key: value for key, value in model.items() if key.endswith("_token_id")}
    if (own := directory / "generation_config.json").exists():
        try:
            config |= json.loads(own.read_bytes())
        except (ValueError, TypeError) as error:
            raise StepError(f"the model's {own.name} is not valid: {error}") from None
    return config


def stop_tokens_in(config: Mapping[str, Any]) -> list[int]:
    known = config.get("eos_token_id")
    return [token for token in (known if isinstance(known, list) else [known]) if token is not None]


def output_names(tied: bool) -> tuple[str, ...]:
    """The names under which files may hold the output layer."""
    # A checkpoint of the model without its head lacks the first part of each name.
    return (EMBEDDINGS, EMBEDDINGS.partition(".")[2], HEAD) if tied else (HEAD,)


def output_rows(directory: Path, tied: bool, tokens: list[int]) -> NDArray[np.float64]:
    """The output layer's rows for these tokens."""
    names = output_names(tied)
    if _is_in_torch_format(directory):
        from shunter_steps.models.base_weights import BaseWeights

        weights = BaseWeights(directory)
        return weights.read(next(filter(weights.shapes.get, names)))[tokens].double().numpy()
    tensors = stored_tensors(directory)
    tensor = tensors[next(filter(tensors.get, names))]
    content = b"".join(tensor.rows(tokens))
    if tensor.dtype == "BF16":  # which numpy lacks: it is the upper half of an fp32
        values = (np.frombuffer(content, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif tensor.dtype in _FLOATS:
        values = np.frombuffer(content, _FLOATS[tensor.dtype])
    else:
        raise StepError(f"the model's output layer is in {tensor.dtype}; use the original weights")
    return values.astype(np.float64).reshape(len(tokens), -1)


def _is_in_torch_format(directory: Path) -> bool:
    return any(directory.glob("pytorch_model.bin*")) and not stored_tensors(directory)
