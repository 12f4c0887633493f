"""A corpus that is tokenized already: the `prepared` folder of an earlier job, wherever it lies."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from shunter.api.names import CORPUS_PREFIX
from shunter.training.settings import Settings
from shunter_steps.core.downloads import note_links
from shunter_steps.core.step import StepError, log
from shunter_steps.data.store import clear_store, finish_store, store_record
from shunter_steps.data.tokenizing import load_plain_tokenizer
from shunter_steps.storage.retries import with_retries
from shunter_steps.storage.selection import check_paths
from shunter_steps.storage.source import RemoteFile, Source
from shunter_steps.storage.variables import settings_under

_RECORD, _SHARD = "dataset.json", "shard-{:05}.u32"
_TOKEN_BYTES = 4


def holds_shards(listed: Sequence[RemoteFile]) -> bool:
    return {_RECORD, _SHARD.format(0)} <= {file.path for file in listed}


def take_shards(
    source: Source,
    listed: Sequence[RemoteFile],
    folder: Path,
    tokenizer: Path,
    settings: Settings,
    vocabulary: int,
) -> None:
    """Fills `folder` as tokenizing would. `tokenizer` and `vocabulary` are the model's."""
    check_paths(listed)
    files = {file.path: file for file in listed}
    clear_store(folder)
    _fetch(
        source, [f for f in listed if f.path == _RECORD or f.path.startswith("tokenizer/")], folder
    )
    record = store_record(folder)
    (folder / _RECORD).unlink()  # it marks the folder as whole
    if not {"tokens", "tokens_per_shard"} <= record.keys():
        raise StepError(f"the shards' {_RECORD} is not Shunter's; use a job's prepared folder")
    _check_tokenizer(folder / "tokenizer", tokenizer, vocabulary)
    tokens = min(record["tokens"], settings.max_tokens or record["tokens"])
    _fetch(source, _whole_shards(files, tokens, record["tokens_per_shard"]), folder)
    note_links(folder)
    finish_store(folder, record | {"tokens": tokens})
    log.info("The corpus is tokenized already, so its shards are used as they are")


def _whole_shards(files: Mapping[str, RemoteFile], tokens: int, each: int) -> list[RemoteFile]:
    shards = []
    for number in range(math.ceil(tokens / each)):
        shard, size = files.get(name := _SHARD.format(number)), min(each, tokens - number * each)
        if not shard or (shard.size or 0) < size * _TOKEN_BYTES:
            raise StepError(f"the corpus's {name} is missing or cut short; copy it there again")
        shards.append(shard)
    return shards


def _check_tokenizer(theirs: Path, ours: Path, vocabulary: int) -> None:
    """Ids from another tokenizer would train without an error, and mean nothing."""
    if not theirs.is_dir():
        raise StepError("the shards have no tokenizer folder; copy the whole prepared folder")
    tokens = load_plain_tokenizer(theirs).get_vocab()
    if (needed := max(tokens.values()) + 1) > vocabulary:
        problem = f"the shards' tokenizer has {needed:,} tokens, but the model {vocabulary:,}"
        raise StepError(f"{problem}; set vocab_size in config.json to at least that")
    if any(ours.glob("tokenizer*")) and load_plain_tokenizer(ours).get_vocab() != tokens:
        fix = "use their model, or give the address of the text"
        raise StepError(f"the shards were made with another tokenizer than the model's; {fix}")


def _fetch(source: Source, files: Sequence[RemoteFile], folder: Path) -> None:
    with settings_under(CORPUS_PREFIX):
        for file in files:
            (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
            with_retries(partial(source.fetch, file, folder), "DOWNLOAD_RETRIES")
