"""The tokens that `prepare` wrote, in place of torchtune's tokenizer and dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torchtune.data import CROSS_ENTROPY_IGNORE_IDX
from torchtune.datasets import PackedDataset

from shunter_steps.data.adjustments import as_trained
from shunter_steps.data.store import TokenStore


class Padding:
    """A stand-in tokenizer. A recipe needs only `pad_id`, and any token can pad the end."""

    pad_id = 0

    def __init__(self, **_: Any) -> None:
        pass


@dataclass(frozen=True)
class _Labelled:
    store: TokenStore

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        example = self.store[index]
        tokens = example.tokens.astype(np.int64)
        labels = np.where(example.is_target, tokens, CROSS_ENTROPY_IGNORE_IDX)
        return {"tokens": tokens.tolist(), "labels": labels.tolist()}


def prepared(tokenizer: Padding, source: str, packed: bool = False) -> Any:
    examples = _Labelled(store := as_trained(TokenStore(Path(source))))
    if packed:
        length = store.record["max_length"]
        return PackedDataset(examples, max_seq_len=length, padding_idx=tokenizer.pad_id)
    return examples
