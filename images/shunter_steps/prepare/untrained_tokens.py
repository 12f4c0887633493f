"""Finds tokens that the data uses but the base model never trained, and reinitializes their rows.

Pre-training pushes the output rows of all tokens that never occur to the same point. These tokens
then always have equal probability, so an adapter cannot select one of them, and a model whose
template ends an answer with one never stops. Each gets a distinct row.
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
_MAX_PEERS = 2048
# A row is untrained if another is this close, in units of the rows' spread. For <|im_end|> the
# distance is 0.02 in SmolLM2-135M and 0.2 in its instruct model. Ordinary tokens are over 0.5.
# The wider limit applies if the model's config does not list the token that ends an answer.
_MIN_DISTANCE, _MIN_DISTANCE_IN_BASE = 0.03, 0.25
# The share of the EOS row in a new end-of-turn row. With more, a tied model confuses the two.
_END_SHARE = 0.5


def write_adjustments(workspace: Workspace, settings: Settings, shape: Shape) -> None:
    store = TokenStore(workspace.prepared)
    closing = next(iter(store.record["stop_tokens"]), None)
    known = stop_tokens_in(generation_config(workspace.model))
    added = json.loads((workspace.tokenizer / "tokenizer.json").read_bytes())["added_tokens"]
    names = {token["id"]: token["content"] for token in added if token["id"] < shape.vocabulary}
    limit = _MIN_DISTANCE if closing is None or closing in known else _MIN_DISTANCE_IN_BASE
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


def _untrained(
    model: Path, shape: Shape, targets: list[int], added: dict[int, str], limit: float
) -> list[int]:
    """Return the tokens whose row is close to an added token's, a padding row, or the mean."""
    if not targets:
        return []
    padding = range(max(0, shape.vocabulary - _SAMPLE), shape.vocabulary)
    peers = sorted({*targets, *list(added)[:_MAX_PEERS], *padding})
    sample = _sample(model, shape, seed=0)
    mean = sample.mean(axis=0)
    spread = np.median(np.linalg.norm(sample - mean, axis=1))
    rows = np.vstack([output_rows(model, shape.tied, peers), mean]) - mean
    own, squares = np.searchsorted(peers, targets), np.square(rows).sum(axis=1)
    distances = squares[own, None] + squares - 2 * rows[own] @ rows.T
    distances[np.arange(len(own)), own] = np.inf
    is_close = (distances < (limit * spread) ** 2).any(axis=1)
    return [token for token, found in zip(targets, is_close, strict=True) if found]


def _new_row(model: Path, shape: Shape, token: int, end: int | None) -> list[float]:
    """Draw a row with the mean and covariance of the others, so that its logit is typical."""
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
