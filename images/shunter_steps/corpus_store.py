"""What pre-training reads: one run of tokens, in shards, cut into windows of one length."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shunter.api.memory import max_length
from shunter.api.settings import Settings
from shunter.api.shape import Shape
from shunter_steps.linked_files import require_unchanged
from shunter_steps.step import StepError
from shunter_steps.token_store import Example, Store, TokenStore, store_record

TOKENS_PER_SHARD = 2**28


def open_store(folder: Path, settings: Settings, shape: Shape) -> Store:
    if settings.synthetic:
        return SyntheticStore(settings, shape)
    return (
        CorpusStore(folder, max_length(settings, shape))
        if settings.pretrain
        else TokenStore(folder)
    )


def windows_needed(settings: Settings) -> int:
    """For `max_steps` to read each once, beside those held out."""
    trained, held_out = (
        (settings.max_steps or 1) * settings.global_batch_size,
        settings.held_out or "0",
    )
    return (
        math.ceil(trained / (1 - float(held_out))) if "." in held_out else trained + int(held_out)
    )


def write_shards(folder: Path, runs: Iterable[NDArray[np.uint32]]) -> dict[str, int]:
    total = 0
    for run in runs:
        while len(run):
            shard, filled = divmod(total, TOKENS_PER_SHARD)
            part, run = np.split(run, [TOKENS_PER_SHARD - filled])
            with _shard_path(folder, shard).open("ab") as file:
                file.write(part.astype("<u4").tobytes())
            total += len(part)
    return {"tokens": total, "tokens_per_shard": TOKENS_PER_SHARD}


class _Windows(Store):
    _length: int

    def lengths(self) -> NDArray[np.int64]:
        return np.full(len(self), self._length)

    def _example(self, tokens: NDArray[np.uint32]) -> Example:
        return Example(tokens, np.arange(self._length) > 0)


class CorpusStore(_Windows):
    """The last windows are the ones held out, so that hardly a document is on both sides."""

    def __init__(self, folder: Path, length: int) -> None:
        require_unchanged(folder)
        record = store_record(folder)
        self._folder, self._length, self._per_shard = folder, length, record["tokens_per_shard"]
        self.counts = {key: record[key] for key in ("documents", "tokens")}
        if not len(self):
            problem = f"the corpus has {record['tokens']:,} tokens, less than one sequence"
            raise StepError(f"{problem}; add text, or lower tokenizer.max_seq_len from {length}")

    def __len__(self) -> int:
        return int(self.counts["tokens"]) // self._length

    def __getitem__(self, index: int) -> Example:
        # Each is mapped for the moment only: a corpus can have more shards than a process files.
        parts, position, end = [], index * self._length, (index + 1) * self._length
        while position < end:
            shard, start = divmod(position, self._per_shard)
            tokens = np.memmap(_shard_path(self._folder, shard), "<u4", "r")
            parts.append(tokens[start : start + end - position])
            position += len(parts[-1])
        return self._example(np.concatenate(parts))


class SyntheticStore(_Windows):
    def __init__(self, settings: Settings, shape: Shape) -> None:
        self._length, self._vocabulary = max_length(settings, shape), shape.vocabulary
        self._count = windows_needed(settings)
        self.counts = {"synthetic": True}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        draw = np.random.RandomState(index).randint
        return self._example(draw(self._vocabulary, size=self._length, dtype=np.uint32))


def _shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05}.u32"
