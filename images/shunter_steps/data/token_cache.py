"""The caches of tokenized data: on the PVC, and in S3 for jobs that share no PVC."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from shunter.protocol.cache import FORMAT_VERSION, RECORD
from shunter_steps.core.cache import Cache, Entry, cache_use
from shunter_steps.core.step import StepError, log
from shunter_steps.data.store import clear_store
from shunter_steps.storage import open_storage
from shunter_steps.storage.base import Storage
from shunter_steps.storage.credentials import Credentials
from shunter_steps.storage.download import check_paths, download_file


@dataclass(frozen=True)
class CachedTokens:
    """The prepared directory, with its entry in the cache if there is a cache."""

    directory: Path
    entry: Entry | None

    def restore(self, of: str) -> bool:
        """Fill the directory from the cache and return True, or leave it empty."""
        clear_store(self.directory)
        cache_use.was_hit = False
        if self.entry and self.entry.files():
            self.entry.restore(self.directory)
            cache_use.was_hit = True
            log.info("Took the tokens of %s from the cache", of)
        return cache_use.was_hit

    def keep(self, label: str) -> None:
        if self.entry:
            self.entry.keep(self.directory, self.names(), label)

    def names(self) -> list[str]:
        files = (path for path in sorted(self.directory.rglob("*")) if path.is_file())
        return [str(path.relative_to(self.directory)) for path in files]


@contextmanager
def cached_tokens(
    directory: Path, cache: Cache | None, key: Callable[[], str]
) -> Iterator[CachedTokens]:
    """Lock the tokens' cache entry. `key` may read all the data, so it is called only if needed."""
    with cache.entry("tokens", key()) if cache else nullcontext() as entry:
        yield CachedTokens(directory, entry)


@dataclass(frozen=True)
class BucketCache:
    """One entry under `dataset.cache`. It is complete once its list of files is there."""

    uri: str
    key: str
    credentials: Credentials

    def restore(self, directory: Path) -> bool:
        with self._open() as entry:
            if not (record := entry.read(RECORD)):
                return False
            check_paths(names := json.loads(record)["files"])
            for name in names:
                if not (file := entry.stat(name)):
                    raise StepError(f"dataset.cache: {self.key} lacks {name}; delete that entry")
                download_file(entry, file, directory / name)
        log.info("Took the tokens from the cache at %s", self.uri)
        return True

    def keep(self, directory: Path, names: Sequence[str]) -> None:
        record = json.dumps({"format_version": FORMAT_VERSION, "files": names}).encode()
        try:
            with self._open() as entry:
                if not entry.read(RECORD):
                    for name in names:
                        entry.upload(name, directory / name)
                    entry.upload(RECORD, record)
        except StepError as error:
            log.warning("Warning: could not add the tokens to dataset.cache: %s", error)

    def _open(self) -> AbstractContextManager[Storage]:
        uri = f"{self.uri.strip().rstrip('/')}/{self.key}"
        return open_storage(uri, self.credentials, field="dataset.cache")
