"""Turns a pre-training corpus into token shards, unless it has them or a cache does."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shunter.api.names import CORPUS_PREFIX, CREDENTIALS_PREFIX
from shunter.api.version import VERSION
from shunter.protocol.cache import key_of
from shunter.training.memory import max_length
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.cache import Cache, cache_use
from shunter_steps.core.downloads import record_links, staging
from shunter_steps.core.step import ProgressLog, StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.data_files import DatasetCard
from shunter_steps.data.documents import Piece, card_of, corpus_files, pieces_of
from shunter_steps.data.preparation import digests, tokenizer_files
from shunter_steps.data.store import (
    clear_store,
    finish_store,
    store_record,
    windows_needed,
    write_shards,
)
from shunter_steps.data.token_cache import BucketCache, cached_tokens
from shunter_steps.data.tokenize import (
    RULES_VERSION,
    TextFrame,
    load_plain_tokenizer,
    text_batches,
)
from shunter_steps.storage import open_storage
from shunter_steps.storage.base import RemoteFile, Snapshot, Storage
from shunter_steps.storage.credentials import Credentials
from shunter_steps.storage.download import (
    check_paths,
    download,
    download_file,
    snapshot_or_outage,
    without_ignored,
)

_BATCH_CHARACTERS = 1_000_000
_URI_FIELD = "spec.initializer.dataset.storageUri"
# Older releases share the cache, and accept only these keys.
_LISTING_KEYS = ("path", "key", "size", "content")
_RECORD, _SHARD = "dataset.json", "shard-{:05}.u32"
_TOKEN_BYTES = 4


def prepare_corpus(workspace: Workspace, settings: Settings, shape: Shape) -> None:
    cache, directory = Cache.from_environment(workspace), workspace.prepared
    tokenizer = workspace.model
    if settings.tokenizer_path:
        tokenizer = workspace.root / "tokenizer"
        download(settings.tokenizer_path, "tokenizer", tokenizer, cache)
    uri = os.environ.get(f"{CORPUS_PREFIX}STORAGE_URI", "").strip()
    credentials = Credentials.from_environment(CORPUS_PREFIX)
    bucket_credentials = Credentials.from_environment(CREDENTIALS_PREFIX)
    with open_storage(uri, credentials, field=_URI_FIELD, is_dataset=True) as source:
        snapshot = _list_corpus(source, uri, workspace, cache)
        listed = without_ignored(snapshot.files, source)
        card = DatasetCard() if settings.data_files else card_of(source, listed, cache)
        with staging(workspace.dataset, [], {"address": uri, **snapshot.origin}):
            if _holds_shards(listed):
                _take_shards(source, listed, directory, tokenizer, settings, shape.vocabulary)
                return
            is_hub = "repository" in snapshot.origin
            files = corpus_files(listed, workspace.dataset, settings, card, is_hub)
        corpus = _Corpus(source, files, tokenizer, settings, shape)
        bucket = None
        if settings.token_cache:
            bucket = BucketCache(settings.token_cache, corpus.key, bucket_credentials)
        with cached_tokens(directory, cache, lambda: corpus.key) as tokens:
            if not tokens.restore(of=uri):
                cache_use.was_hit = bool(bucket and bucket.restore(directory))
                if not cache_use.was_hit:
                    corpus.write(directory)
                tokens.keep(uri)
            if bucket:
                bucket.keep(directory, tokens.names())


def _list_corpus(source: Storage, uri: str, workspace: Workspace, cache: Cache | None) -> Snapshot:
    """List the corpus's files. In an outage, the cached listing may lead to cached tokens."""
    request = key_of(source.server, uri, "corpus")
    last = cache.recall(request) if cache else {}
    snapshot = snapshot_or_outage(source, workspace.dataset, is_cached=bool(last))
    if isinstance(snapshot, StepError):
        log.warning("Using the cached list of the corpus's files: %s", snapshot)
        return Snapshot([RemoteFile(**file) for file in last["files"]], last["origin"])
    if cache:
        files = [{key: getattr(file, key) for key in _LISTING_KEYS} for file in snapshot.files]
        cache.remember(request, {"files": files, "origin": snapshot.origin})
    return snapshot


def token_budget(settings: Settings, shape: Shape) -> int | None:
    """Return `dataset.max_tokens`, or else the tokens that the steps and evaluation need."""
    if settings.max_tokens or not settings.max_steps:
        return settings.max_tokens
    return windows_needed(settings) * max_length(settings, shape)


@dataclass
class _Corpus:
    source: Storage
    files: Sequence[RemoteFile]
    tokenizer_directory: Path
    settings: Settings
    shape: Shape

    def __post_init__(self) -> None:
        self._documents, self._budget = 0, token_budget(self.settings, self.shape)
        self.key = key_of(
            VERSION,
            RULES_VERSION,
            [(file.path, file.size, file.content) for file in self.files],
            digests(tokenizer_files(self.tokenizer_directory)),
            self.settings.model_dump(include={"source", "column_map"}),
            self._budget,
            self.shape.vocabulary,
        )

    def write(self, directory: Path) -> None:
        tokenizer = load_plain_tokenizer(self.tokenizer_directory)
        if (needed := max(tokenizer.get_vocab().values()) + 1) > self.shape.vocabulary:
            raise StepError(
                f"the tokenizer has {needed:,} tokens, but the model {self.shape.vocabulary:,}; "
                f"set vocab_size in config.json to {math.ceil(needed / 128) * 128:,}"
            )
        tokenizer.save_pretrained(directory / "tokenizer")
        counts = write_shards(directory, self._token_batches(tokenizer))
        if not counts["tokens"]:
            raise StepError("the corpus has no text; check its URI")
        stops = _document_frame(tokenizer).end
        finish_store(directory, {**counts, "documents": self._documents, "stop_tokens": stops})

    def _token_batches(self, tokenizer: Any) -> Iterator[NDArray[np.uint32]]:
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
    """Prefer an end-of-text token, since a chat model's `eos_token` ends a turn."""
    special = tokenizer.get_added_vocab()
    own = [special[token] for token in ("<|endoftext|>", "<|end_of_text|>") if token in special]
    return TextFrame(tokenizer, next(iter(own), None))


def _holds_shards(listed: Sequence[RemoteFile]) -> bool:
    return {_RECORD, _SHARD.format(0)} <= {file.path for file in listed}


def _take_shards(
    source: Storage,
    listed: Sequence[RemoteFile],
    directory: Path,
    tokenizer: Path,
    settings: Settings,
    vocabulary: int,
) -> None:
    """Use an earlier job's `prepared` directory. `tokenizer` and `vocabulary` are the model's."""
    check_paths(files := {file.path: file for file in listed})
    clear_store(directory)
    for file in listed:
        if file.path == _RECORD or file.path.startswith("tokenizer/"):
            download_file(source, file, directory / file.path)
    record = store_record(directory)
    (directory / _RECORD).unlink()  # it would mark the directory as complete
    if not {"tokens", "tokens_per_shard"} <= record.keys():
        raise StepError(f"the shards' {_RECORD} is not Shunter's; use a job's prepared directory")
    _check_tokenizer(directory / "tokenizer", tokenizer, vocabulary)
    tokens = min(record["tokens"], settings.max_tokens or record["tokens"])
    for file in _needed_shards(files, tokens, record["tokens_per_shard"]):
        download_file(source, file, directory / file.path)
    record_links(directory)
    finish_store(directory, record | {"tokens": tokens})
    log.info("The corpus is already tokenized; using its shards")


def _needed_shards(
    files: Mapping[str, RemoteFile], tokens: int, per_shard: int
) -> list[RemoteFile]:
    shards = []
    for number in range(math.ceil(tokens / per_shard)):
        shard, size = (
            files.get(name := _SHARD.format(number)),
            min(per_shard, tokens - number * per_shard),
        )
        if not shard or (shard.size or 0) < size * _TOKEN_BYTES:
            raise StepError(f"the corpus's {name} is missing or truncated; copy it there again")
        shards.append(shard)
    return shards


def _check_tokenizer(theirs: Path, ours: Path, vocabulary: int) -> None:
    """Raise if the tokenizers differ: training on the wrong token IDs would give no error."""
    if not theirs.is_dir():
        raise StepError("the shards have no tokenizer; copy the whole prepared directory")
    tokens = load_plain_tokenizer(theirs).get_vocab()
    if (needed := max(tokens.values()) + 1) > vocabulary:
        problem = f"the shards' tokenizer has {needed:,} tokens, but the model {vocabulary:,}"
        raise StepError(f"{problem}; set vocab_size in config.json to at least that")
    if any(ours.glob("tokenizer*")) and load_plain_tokenizer(ours).get_vocab() != tokens:
        fix = "use their model, or give the URI of the text"
        raise StepError(f"the shards were made with a tokenizer other than the model's; {fix}")
