"""The caches of tokenized data: on the PVC, and in S3 for jobs that share no PVC."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from shunter.protocol.cache import FORMAT_VERSION, RECORD
from shunter_steps.core.cache import Cache, cache_use
from shunter_steps.core.step import StepError, log
from shunter_steps.data.store import clear_store
from shunter_steps.storage import open_storage
from shunter_steps.storage.base import Storage
from shunter_steps.storage.credentials import Credentials
from shunter_steps.storage.download import check_paths, download_file


@contextmanager
def cached_tokens(
    directory: Path, cache: Cache | None, key: Callable[[], str], source: str, label: str
) -> Iterator[bool]:
    """Fill `directory` from the cache and yield True. Or yield False, and cache what is written.

    The entry is locked meanwhile. `key` may read all the data, so it is called only if needed.
    """
    with cache.entry("tokens", key()) if cache else nullcontext() as entry:
        clear_store(directory)
        cache_use.was_hit = was_hit = bool(entry and entry.files())
        if entry and was_hit:
            entry.restore(directory)
            log.info("Took the tokens of %s from the cache", source)
        yield was_hit
        if entry and not was_hit:
            entry.keep(directory, _file_names(directory), label)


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

    def keep(self, directory: Path) -> None:
        names = _file_names(directory)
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


def _file_names(directory: Path) -> list[str]:
    return [str(p.relative_to(directory)) for p in sorted(directory.rglob("*")) if p.is_file()]
