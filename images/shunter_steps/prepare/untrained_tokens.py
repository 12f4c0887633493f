"""Finds the tokens that the data teaches but the base model never learnt, and makes them learnable.

Pre-training pushes the output rows of all tokens that never occur to one point. Such tokens then
share their probability whatever the layers below compute, so an adapter cannot pick one of them,
and a model whose template closes with one does not stop. Each gets a row of its own.
"""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shunter.training.engines.torchtune import TuneSettings
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.data.store import TokenStore
from shunter_steps.models.model_directory import generation_config, output_rows, stop_tokens_in

Rows = NDArray[np.float64]

_SAMPLE = 256
_MOST_PEERS = 2048
# A row's distance to the nearest other, in units of the rows' spread. In SmolLM2-135M that of
# <|im_end|> is 0.02, in its instruct model 0.2, and that of an ordinary token above 0.5. The wider
# limit holds where the model's own config does not know the token that closes an answer.
_TWINS, _TWINS_IN_A_BASE = 0.03, 0.25
# Of the end of text in a new closing token. With more, a tied model takes a turn for a document.
_END_SHARE = 0.5


def write_adjustments(workspace: Workspace, settings: Settings, shape: Shape) -> None:
    store = TokenStore(workspace.prepared)
    closing = next(iter(store.record["stop_tokens"]), None)
    known = stop_tokens_in(generation_config(workspace.model))
    names = _added_tokens(workspace.tokenizer, shape.vocabulary)
    limit = _TWINS if closing is None or closing in known else _TWINS_IN_A_BASE
    tokens = _untrained(workspace.model, shape, store.targets_among(list(names)), names, limit)

    ends = [token for token in known if token not in tokens and 0 <= token < shape.vocabulary]
    end = ends[0] if ends and closing in tokens else None
    rows = [_new_row(workspace.model, shape, t, end if t == closing else None) for t in tokens]
    if tokens:
        listed = ", ".join(names[token] for token in tokens[:10])
        log.info("The base model never learnt %s. Each gets a new row in the output layer", listed)
    Adjustments(
        new_tokens=tokens,
        new_rows=rows,
        tied=bool(tokens) and shape.tied,
        end_token=end,
        fills_last_step=isinstance(settings, TuneSettings),
    ).write(workspace.prepared)


def _added_tokens(tokenizer: Path, vocabulary: int) -> dict[int, str]:
    added = json.loads((tokenizer / "tokenizer.json").read_bytes())["added_tokens"]
    return {token["id"]: token["content"] for token in added if token["id"] < vocabulary}


def _untrained(
    model: Path, shape: Shape, taught: list[int], added: dict[int, str], limit: float
) -> list[int]:
    """Unused tokens are the added ones, or pad the vocabulary. A resized model has the mean."""
    if not taught:
        return []
    padding = range(max(0, shape.vocabulary - _SAMPLE), shape.vocabulary)
    peers = sorted({*taught, *list(added)[:_MOST_PEERS], *padding})
    sample = _sample(model, shape, seed=0)
    mean = sample.mean(axis=0)
    spread = np.median(np.linalg.norm(sample - mean, axis=1))
    rows = np.vstack([output_rows(model, shape.tied, peers), mean]) - mean
    own, squares = np.searchsorted(peers, taught), np.square(rows).sum(axis=1)
    distances = squares[own, None] + squares - 2 * rows[own] @ rows.T
    distances[np.arange(len(own)), own] = np.inf
    has_twin = (distances < (limit * spread) ** 2).any(axis=1)
    return [token for token, found in zip(taught, has_twin, strict=True) if found]


def _new_row(model: Path, shape: Shape, token: int, end: int | None) -> list[float]:
    """Drawn with the mean and covariance of the vocabulary's, so its logit is an ordinary one."""
    sample = _sample(model, shape, seed=token)
    mean = sample.mean(axis=0)
    row = mean + (sample[::2] - sample[1::2]).sum(axis=0) / np.sqrt(_SAMPLE)
    if end is not None:
        row += _END_SHARE * (output_rows(model, shape.tied, [end])[0] - mean)
    in_bf16 = row.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)
    values: list[float] = in_bf16.view(np.float32).tolist()  # the same in every dtype
    return values


def _sample(model: Path, shape: Shape, seed: int) -> Rows:
    tokens = np.random.RandomState(seed).randint(shape.vocabulary, size=_SAMPLE)
    return output_rows(model, shape.tied, tokens.tolist())
