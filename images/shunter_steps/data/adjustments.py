"""The adjustments to the model and the data that `prepare` chose for a fine-tuning run.

Checkpoints record the adjustments, and a run that resumes takes those of its checkpoint. A
checkpoint without that record, as in 0.1.0, has none.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shunter_steps.core.workspace import read_record, write_record
from shunter_steps.data.store import Example, TokenStore

_RECORD = "adjustments.json"
_FINGERPRINT_KEY = "adjustments"
_CLOSING_LENGTH = 3  # the most tokens that a template writes after an answer


@dataclass(frozen=True)
class Adjustments:
    """The contents of prepared/adjustments.json."""

    new_tokens: list[int] = field(default_factory=list)
    """Target tokens that the base model never trained. Each gets a new output row."""
    new_rows: list[list[float]] = field(default_factory=list)
    tied: bool = False
    """Whether the embeddings share those rows."""
    end_token: int | None = None
    """The base model's EOS token. It follows the last answer, so that generation stops there."""
    fills_last_step: bool = False
    """True if torchtune pads an epoch's short last step, instead of dropping it."""

    @classmethod
    def read(cls, prepared: Path) -> "Adjustments":
        path = prepared / _RECORD
        return cls(**read_record(path, "prepare")) if path.exists() else cls()

    def write(self, prepared: Path) -> None:
        write_record(prepared / _RECORD, asdict(self))


def adjustments_fingerprint(prepared: Path) -> dict[str, Any]:
    """The adjustments' part of the fingerprint. The rows follow from the base weights."""
    if (adjustments := Adjustments.read(prepared)) == Adjustments():
        return {}
    return {_FINGERPRINT_KEY: asdict(replace(adjustments, new_rows=[]))}


def follow_checkpoint(prepared: Path, fingerprint: Mapping[str, Any]) -> None:
    """Drop the adjustments if the checkpoint was trained without them."""
    if _FINGERPRINT_KEY not in fingerprint:
        (prepared / _RECORD).unlink(missing_ok=True)


def as_trained(store: TokenStore) -> TokenStore:
    """The store's examples as the engines train on them."""
    token = Adjustments.read(store.directory).end_token
    return store if token is None else _WithEndToken(store.directory, token)


class _WithEndToken(TokenStore):
    """Appends a token to each example that ends with a closed answer, where there is room."""

    def __init__(self, directory: Path, token: int) -> None:
        super().__init__(directory)
        self._token = np.uint32(token)

    def __getitem__(self, index: int) -> Example:
        example = super().__getitem__(index)
        if not self._gains(np.array([index]), np.array([len(example.tokens)]))[0]:
            return example
        tokens = np.append(example.tokens, self._token)
        return replace(example, tokens=tokens, is_target=np.append(example.is_target, True))

    def lengths(self) -> NDArray[np.int64]:
        lengths = super().lengths()
        return lengths + self._gains(np.arange(len(self)), lengths)

    def _gains(self, indexes: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.bool_]:
        back = np.minimum(np.arange(1, _CLOSING_LENGTH + 1), lengths[:, None])
        last = self._ends[indexes].astype(np.int64)[:, None] - back
        is_closing = (self._tokens[last] == self.record["stop_tokens"][0]) & self._targets[last]
        is_ended = (self._tokens[last] == self._token).any(axis=1)
        has_room = lengths < self.record["max_length"]
        return np.asarray(is_closing.any(axis=1) & ~is_ended & has_room)
