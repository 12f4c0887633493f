"""The prepared dataset: every example's tokens end to end, read through a memory map."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shunter_steps.workspace import read_record, write_record

_RECORD = "dataset.json"
_TOKENS, _TARGETS, _ENDS = "tokens.u32", "targets.u8", "ends.u64"


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.uint32]
    is_target: NDArray[np.bool_]
    """Whether the loss counts the prediction of each token. Never true of the first."""


def write_examples(folder: Path, examples: Iterable[Example]) -> dict[str, int]:
    """Returns the counts. The store is not readable until `finish_store` has run."""
    counts = {"examples": 0, "tokens": 0, "target_tokens": 0}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _RECORD).unlink(missing_ok=True)
    with (
        (folder / _TOKENS).open("wb") as tokens,
        (folder / _TARGETS).open("wb") as targets,
        (folder / _ENDS).open("wb") as ends,
    ):
        for example in examples:
            counts["examples"] += 1
            counts["tokens"] += len(example.tokens)
            counts["target_tokens"] += int(example.is_target.sum())
            tokens.write(example.tokens.astype("<u4").tobytes())
            targets.write(example.is_target.tobytes())
            ends.write(counts["tokens"].to_bytes(8, "little"))
    return counts


def finish_store(folder: Path, counts: dict[str, int]) -> None:
    write_record(folder / _RECORD, counts)


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.counts: dict[str, int] = read_record(folder / _RECORD, "prepare")
        self._tokens = np.memmap(folder / _TOKENS, "<u4", "r")
        self._targets = np.memmap(folder / _TARGETS, np.bool_, "r")
        self._ends = np.memmap(folder / _ENDS, "<u8", "r")

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Example:
        span = slice(int(self._ends[index - 1]) if index else 0, int(self._ends[index]))
        return Example(self._tokens[span], self._targets[span])
