"""The prepared tokens, as memory-mapped files: a list of examples, or a corpus in shards."""

import math
import shutil
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from shunter.training.memory import max_length
from shunter.training.mixture import apportion
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.downloads import require_unchanged
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import read_record, write_record

RECORD, SHARD = "dataset.json", "shard-{:05}.u32"
TOKENS_PER_SHARD = 2**28
_TOKENS, _TARGETS, _ENDS = "tokens.u32", "targets.u8", "ends.u64"
_ROW_STARTS = "row_starts.bool"  # read only if the record counts rows_split
_FIELDS, _FIELD_ENDS = "fields.u8", "field_ends.u64"
_SCANNED_AT_ONCE = 2**24
_COUNTS = ("rows", "rows_dropped", "rows_truncated", "examples", "tokens", "target_tokens")


@dataclass(frozen=True)
class Example:
    """One training sequence."""

    tokens: NDArray[np.uint32]
    is_target: NDArray[np.bool_]
    """Whether the loss counts the prediction of each token. Never true of the first."""
    starts_row: bool = True
    """False for a row's further sequences. In a batch, those share the prompt of the one before."""
    fields: bytes = b""
    """What an objective needs of the row besides its tokens, as JSON."""


E = TypeVar("E", bound=Example)


def count_tokens(batch: Sequence[Example]) -> int:
    return sum(len(example.tokens) for example in batch)


def count_targets(batch: Sequence[Example]) -> int:
    return sum(int(example.is_target.sum()) for example in batch)


def groups_of(batch: Sequence[E]) -> list[list[E]]:
    """The sequences of a batch, with those that share a prompt together."""
    groups: list[list[E]] = []
    for example in batch:
        if example.starts_row or not groups:
            groups.append([])
        groups[-1].append(example)
    return groups


def answers_of(example: Example) -> Iterator[tuple[list[int], list[int]]]:
    """Yield each unbroken span of targets, as the tokens before it and its own."""
    edges = np.flatnonzero(np.diff(example.is_target, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        yield example.tokens[:start].tolist(), example.tokens[start:stop].tolist()


def write_examples(directory: Path, examples: Iterable[Example]) -> dict[str, int]:
    """Write the examples and return their counts. `finish_store` makes them readable."""
    counts = {"examples": 0, "tokens": 0, "target_tokens": 0}
    directory.mkdir(parents=True, exist_ok=True)
    with (
        (directory / _TOKENS).open("wb") as tokens,
        (directory / _TARGETS).open("wb") as targets,
        (directory / _ENDS).open("wb") as ends,
        (directory / _ROW_STARTS).open("wb") as row_starts,
    ):
        for example in _with_fields_written(examples, directory):
            counts["examples"] += 1
            counts["tokens"] += len(example.tokens)
            counts["target_tokens"] += int(example.is_target.sum())
            tokens.write(example.tokens.astype("<u4").tobytes())
            targets.write(example.is_target.tobytes())
            ends.write(counts["tokens"].to_bytes(8, "little"))
            row_starts.write(bytes([example.starts_row]))
    return counts


def _with_fields_written(examples: Iterable[Example], directory: Path) -> Iterator[Example]:
    """Pass the examples on. The files exist only if they have fields, as all or none do."""
    with ExitStack() as stack:
        files: list[BinaryIO] = []
        for example in examples:
            if example.fields:
                paths = (directory / name for name in (_FIELDS, _FIELD_ENDS))
                files = files or [stack.enter_context(path.open("wb")) for path in paths]
                files[0].write(example.fields)
                files[1].write(files[0].tell().to_bytes(8, "little"))
            yield example


def clear_store(directory: Path) -> None:
    """Delete the store. Overwriting it could change the cache, to which its files may link."""
    shutil.rmtree(directory, ignore_errors=True)


def finish_store(directory: Path, record: dict[str, Any]) -> None:
    write_record(directory / RECORD, record)


def store_record(directory: Path) -> dict[str, Any]:
    return read_record(directory / RECORD, "prepare")


class Store(ABC):
    """An indexed collection of examples."""

    counts: dict[str, Any]
    """The counts that summary.json reports."""
    sources: Sequence[dict[str, Any]] = ()
    """With dataset.weights, the `name` and the number of `examples` of each source, in order."""
    _held_out_at_end = 0
    """The number of examples that came from a held-out split or held-out files."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Example: ...

    @abstractmethod
    def lengths(self) -> NDArray[np.int64]: ...

    def sequences(self, index: int) -> list[Example]:
        """All the sequences of an example."""
        return [self[index]]

    def rows(self) -> NDArray[np.int64]:
        """Each example's row. A row's examples are held out together, or its answers would leak."""
        return np.arange(len(self))

    def split(self, settings: Settings) -> tuple["Examples", "Examples"]:
        """Return the training examples and the held-out ones."""
        is_held_out = np.zeros(len(self), np.bool_)
        if amount := settings.held_out_amount:
            is_held_out = self._is_held_out(amount)
        elif settings.held_out:
            if not self._held_out_at_end:
                problem = f"dataset.held_out={settings.held_out} gives no example"
                raise StepError(f"{problem}; add data there, or name other files")
            is_held_out[-self._held_out_at_end :] = True
        training = Examples(self, np.flatnonzero(~is_held_out))
        for source, indexes in zip(self.sources, training.by_source(), strict=True):
            if not len(indexes):
                problem = f'dataset.held_out={amount} takes all of "{source["name"]}"'
                raise StepError(f"{problem}; lower it, or name held-out files")
        return training, Examples(self, np.flatnonzero(is_held_out))

    def _is_held_out(self, amount: str) -> NDArray[np.bool_]:
        total = int((rows := self.rows())[-1]) + 1
        count = max(1, round(float(amount) * total)) if "." in amount else int(amount)
        if count >= total:
            unit = "examples" if total == len(self) else "rows"
            problem = f"dataset.held_out={amount} takes {count:,} of the {total:,} {unit}"
            raise StepError(f"{problem}; leave some on each side")
        is_held_out = np.zeros(total, np.bool_)
        is_held_out[self._held_out_rows(count, total)] = True
        return is_held_out[rows]

    def _held_out_rows(self, count: int, total: int) -> NDArray[np.int64]:
        """The last of each source, in proportion to its size."""
        sizes = [source["examples"] for source in self.sources] or [total]
        parts = zip(accumulate(sizes), apportion(count, sizes), strict=True)
        return np.concatenate([np.arange(end - taken, end) for end, taken in parts])


class TokenStore(Store):
    """The tokenized examples of a fine-tuning dataset."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.record = directory, store_record(directory)
        self.counts = {key: self.record[key] for key in _COUNTS}
        self.sources = self.record.get("sources", ())
        self._held_out_at_end = self.record.get("held_out_split_examples", 0)
        self._tokens = np.memmap(directory / _TOKENS, "<u4", "r")
        self._targets = np.memmap(directory / _TARGETS, np.bool_, "r")
        self._ends = np.memmap(directory / _ENDS, "<u8", "r")
        self._fields = self._field_ends = None
        if (directory / _FIELDS).exists():
            self._fields = np.memmap(directory / _FIELDS, np.uint8, "r")
            self._field_ends = np.memmap(directory / _FIELD_ENDS, "<u8", "r")

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Example:
        span, fields = _span(self._ends, index), b""
        if self._fields is not None and self._field_ends is not None:
            fields = self._fields[_span(self._field_ends, index)].tobytes()
        return Example(self._tokens[span], self._targets[span], fields=fields)

    def lengths(self) -> NDArray[np.int64]:
        return np.asarray(np.diff(self._ends.astype(np.int64), prepend=0), np.int64)

    def targets_among(self, tokens: list[int]) -> list[int]:
        """Return those of `tokens` that some example trains on."""
        found: set[int] = set()
        for start in range(0, len(self._tokens), _SCANNED_AT_ONCE):
            # Not through the memory maps, which would keep the whole store resident.
            span = np.fromfile(self.directory / _TOKENS, "<u4", _SCANNED_AT_ONCE, offset=4 * start)
            targets = span[
                np.fromfile(self.directory / _TARGETS, np.bool_, len(span), offset=start)
            ]
            found.update(np.unique(targets[np.isin(targets, tokens)]).tolist())
        return sorted(found)

    def rows(self) -> NDArray[np.int64]:
        if not self.record.get("rows_split"):
            return super().rows()
        return np.cumsum(np.fromfile(self.directory / _ROW_STARTS, np.bool_), dtype=np.int64) - 1

    def target_counts(self) -> NDArray[np.int64]:
        return np.fromiter((flags.count(1) for flags in self._stored(_TARGETS, 1)), np.int64)

    def hashes(self) -> NDArray[np.int64]:
        """A hash of each example's tokens, which is valid only within this process."""
        return np.fromiter(map(hash, self._stored(_TOKENS, 4)), np.int64)

    def _stored(self, name: str, width: int) -> Iterator[bytes]:
        """Read each example's bytes. Through the memory map, the whole file would stay resident."""
        with (self.directory / name).open("rb") as file:
            yield from map(file.read, map(int, width * TokenStore.lengths(self)))

    def _held_out_rows(self, count: int, total: int) -> NDArray[np.int64]:
        """Shuffle, as rows are often sorted. Ignore the seed, so that runs are comparable."""
        return np.random.RandomState(0).permutation(total)[total - count :]


def _span(ends: NDArray[Any], index: int) -> slice:
    return slice(int(ends[index - 1]) if index else 0, int(ends[index]))


class PairStore(TokenStore):
    """Preference pairs, each stored as two sequences. An index gives the chosen one."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.counts["examples"] //= 2
        self.sources = [source | {"examples": source["examples"] // 2} for source in self.sources]
        self._held_out_at_end //= 2

    def __len__(self) -> int:
        return len(self._ends) // 2

    def __getitem__(self, index: int) -> Example:
        return super().__getitem__(2 * index)

    def sequences(self, index: int) -> list[Example]:
        return [self[index], replace(super().__getitem__(2 * index + 1), starts_row=False)]

    def lengths(self) -> NDArray[np.int64]:
        return _by_pair(super().lengths())

    def target_counts(self) -> NDArray[np.int64]:
        return _by_pair(super().target_counts())

    def hashes(self) -> NDArray[np.int64]:
        return _by_pair(super().hashes())


def _by_pair(values: NDArray[np.int64]) -> NDArray[np.int64]:
    return values[::2] + values[1::2]


@dataclass(frozen=True)
class Examples:
    """A subset of a store."""

    store: Store
    indexes: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, index: int) -> Example:
        return self.store[int(self.indexes[index])]

    def sequences(self, positions: Iterable[int]) -> list[Example]:
        return [each for n in positions for each in self.store.sequences(int(self.indexes[n]))]

    def by_source(self) -> list[NDArray[np.int64]]:
        """Return the indexes that each source of dataset.weights has here. Without, no list."""
        ends = list(accumulate(source["examples"] for source in self.store.sources))
        return np.split(self.indexes, np.searchsorted(self.indexes, ends))[:-1]

    def batched(self, size: int) -> Iterator[list[Example]]:
        for start in range(0, len(self), size):
            yield self.sequences(range(start, min(start + size, len(self))))


def open_store(directory: Path, settings: Settings, shape: Shape) -> Store:
    if settings.synthetic:
        return SyntheticStore(settings, shape)
    if settings.reads_corpus:
        return CorpusStore(directory, max_length(settings, shape))
    return open_examples(directory, settings)


def open_examples(directory: Path, settings: Settings) -> TokenStore:
    return (PairStore if settings.sequences_per_example > 1 else TokenStore)(directory)


def windows_needed(settings: Settings) -> int:
    """Return the number of sequences that `max_steps` reads, plus the held-out ones."""
    trained = (settings.max_steps or 1) * settings.global_batch_size
    if "." in (held_out := settings.held_out_amount or "0"):
        return math.ceil(trained / (1 - float(held_out)))
    return trained + int(held_out)


def write_shards(directory: Path, runs: Iterable[NDArray[np.uint32]]) -> dict[str, int]:
    total = 0
    for run in runs:
        while len(run):
            shard, filled = divmod(total, TOKENS_PER_SHARD)
            part, run = np.split(run, [TOKENS_PER_SHARD - filled])
            with (directory / SHARD.format(shard)).open("ab") as file:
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
    """A corpus, cut into equal sequences. The last are held out, so few documents are split."""

    def __init__(self, directory: Path, length: int) -> None:
        require_unchanged(directory)
        record = store_record(directory)
        self._directory, self._length = directory, length
        self._per_shard = record["tokens_per_shard"]
        self.counts = {key: record[key] for key in ("documents", "tokens")}
        sources, held_out = record.get("sources", []), record.get("held_out")
        self.sources = [source | {"examples": source["tokens"] // length} for source in sources]
        self._held_out_at_end = held_out["tokens"] // length if held_out else 0
        # No sequence spans two parts, so each part's last tokens may be left over.
        parts = {f'the source "{source["name"]}"': source["tokens"] for source in sources}
        parts = parts or {"the corpus": record["tokens"] - (held_out["tokens"] if held_out else 0)}
        parts |= {"dataset.held_out": held_out["tokens"]} if held_out else {}
        for name, tokens in parts.items():
            if tokens < length:
                problem = f"{name} has {tokens:,} tokens, less than one sequence"
                fix = f"add text, or lower tokenizer.max_seq_len from {length}"
                raise StepError(f"{problem}; {fix}")
        self._first_tokens = [0, *accumulate(parts.values())]
        self._first_indexes = [0, *accumulate(tokens // length for tokens in parts.values())]

    def __len__(self) -> int:
        return int(self._first_indexes[-1])

    def __getitem__(self, index: int) -> Example:
        part = bisect_right(self._first_indexes, index) - 1
        position = self._first_tokens[part] + (index - self._first_indexes[part]) * self._length
        # Shards are mapped one at a time, as a corpus can exceed the limit of open files.
        runs, end = [], position + self._length
        while position < end:
            shard, start = divmod(position, self._per_shard)
            tokens = np.memmap(self._directory / SHARD.format(shard), "<u4", "r")
            runs.append(tokens[start : start + end - position])
            position += len(runs[-1])
        return self._example(np.concatenate(runs))


class SyntheticStore(_Windows):
    """Random tokens, for benchmarks."""

    def __init__(self, settings: Settings, shape: Shape) -> None:
        self._length, self._vocabulary = max_length(settings, shape), shape.vocabulary
        self._count = windows_needed(settings)
        self.counts = {"synthetic": True}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        draw = np.random.RandomState(index).randint
        return self._example(draw(self._vocabulary, size=self._length, dtype=np.uint32))
