"""Streams a corpus into token shards, unless a cache has them."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shunter.api.names import CORPUS_PREFIX
from shunter.api.version import VERSION
from shunter.protocol.cache import key_of
from shunter.training.memory import max_length
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.cache import Cache
from shunter_steps.core.cache_use import cache_use
from shunter_steps.core.downloads import staging
from shunter_steps.core.step import ProgressLog, StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.bucket_cache import restore_from_bucket, save_to_bucket
from shunter_steps.data.dataset_card import DatasetCard
from shunter_steps.data.documents import Piece, card_of, corpus_files, pieces_of
from shunter_steps.data.preparation import digests, tokenizer_files
from shunter_steps.data.shards import holds_shards, take_shards
from shunter_steps.data.store import finish_store, windows_needed, write_shards
from shunter_steps.data.token_cache import cached_tokens
from shunter_steps.data.tokenizing import (
    RULES_VERSION,
    TextFrame,
    load_plain_tokenizer,
    text_batches,
)
from shunter_steps.storage.download import download, open_source
from shunter_steps.storage.listing import corpus_listing
from shunter_steps.storage.selection import without_ignored
from shunter_steps.storage.source import RemoteFile, Source
from shunter_steps.storage.variables import settings_under

_BATCH_CHARACTERS = 1_000_000


def prepare_corpus(workspace: Workspace, settings: Settings, shape: Shape) -> None:
    cache, folder = Cache.from_environment(workspace), workspace.prepared
    tokenizer = workspace.model
    if settings.tokenizer_path:
        download(
            settings.tokenizer_path, "tokenizer", tokenizer := workspace.root / "tokenizer", cache
        )
    address = os.environ.get(f"{CORPUS_PREFIX}STORAGE_URI", "").strip()
    with settings_under(CORPUS_PREFIX):
        source = open_source(address, "dataset", workspace.dataset)
        listed, origin = corpus_listing(source, address, cache)
        listed = without_ignored(listed, os.environ.get("IGNORE_PATTERNS", ""))
        card = DatasetCard() if settings.data_files else card_of(source, listed, cache)
    with staging(workspace.dataset, [], {"address": address, **origin}):
        if holds_shards(listed):
            take_shards(source, listed, folder, tokenizer, settings, shape.vocabulary)
            return
        files = corpus_files(listed, workspace.dataset, settings, card, "repository" in origin)
    corpus = _Corpus(source, files, tokenizer, settings, shape)

    with cached_tokens(folder, cache, lambda: corpus.key) as tokens:
        if not tokens.restore(of=address):
            cache_use.was_hit = restore_from_bucket(settings.token_cache, corpus.key, folder)
            if not cache_use.was_hit:
                corpus.write(folder)
            tokens.keep(address)
        save_to_bucket(settings.token_cache, corpus.key, folder, tokens.names())


def token_budget(settings: Settings, shape: Shape) -> int | None:
    """Unless it is given: what the steps will read once, and what is held out."""
    if settings.max_tokens or not settings.max_steps:
        return settings.max_tokens
    return windows_needed(settings) * max_length(settings, shape)


@dataclass
class _Corpus:
    source: Source
    files: Sequence[RemoteFile]
    tokenizer_folder: Path
    settings: Settings
    shape: Shape

    def __post_init__(self) -> None:
        self._documents, self._budget = 0, token_budget(self.settings, self.shape)
        self.key = key_of(
            VERSION,
            RULES_VERSION,
            [(file.path, file.size, file.content) for file in self.files],
            digests(tokenizer_files(self.tokenizer_folder)),
            self.settings.model_dump(include={"source", "column_map"}),
            self._budget,
            self.shape.vocabulary,
        )

    def write(self, folder: Path) -> None:
        tokenizer = load_plain_tokenizer(self.tokenizer_folder)
        if (needed := max(tokenizer.get_vocab().values()) + 1) > self.shape.vocabulary:
            raise StepError(
                f"the tokenizer has {needed:,} tokens, but the model {self.shape.vocabulary:,}; "
                f"set vocab_size in config.json to {math.ceil(needed / 128) * 128:,}"
            )
        tokenizer.save_pretrained(folder / "tokenizer")
        with settings_under(CORPUS_PREFIX):
            counts = write_shards(folder, self._runs(tokenizer))
        if not counts["tokens"]:
            raise StepError("the corpus has no text; check its address")
        stops = _document_frame(tokenizer).end
        finish_store(folder, {**counts, "documents": self._documents, "stop_tokens": stops})

    def _runs(self, tokenizer: Any) -> Iterator[NDArray[np.uint32]]:
        core, frame = tokenizer.backend_tokenizer, _document_frame(tokenizer)
        progress, total = ProgressLog(self._budget, "tokens"), 0
        for batch in text_batches(self._pieces(), _BATCH_CHARACTERS):
            encodings = core.encode_batch_fast(
                [piece.text for piece in batch], add_special_tokens=False
            )
            parts: list[list[int]] = []
            for piece, encoding in zip(batch, encodings, strict=True):
                start = frame.before(piece.text) if piece.first else []
                ids = [*start, *encoding.ids, *(frame.after(piece.text) if piece.last else [])]
                parts.append(ids[: self._budget - total] if self._budget else ids)
                self._documents += piece.first
                if (total := total + len(parts[-1])) == self._budget:
                    break
            yield np.fromiter(chain.from_iterable(parts), np.uint32)
            progress.report(total)
            if total == self._budget:
                return

    def _pieces(self) -> Iterator[Piece]:
        for file in self.files:
            log.info("Reading %s", file.path)
            yield from pieces_of(self.source, file, self.settings)


def _document_frame(tokenizer: Any) -> TextFrame:
    """A chat model's `eos_token` ends a turn, and its vocabulary has another that ends a text."""
    special = tokenizer.get_added_vocab()
    own = [special[token] for token in ("<|endoftext|>", "<|end_of_text|>") if token in special]
    return TextFrame(tokenizer, next(iter(own), None))
