"""The prepared folder's entry in the cache, if there is a cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from shunter_steps.core.cache import Cache, Entry
from shunter_steps.core.cache_use import cache_use
from shunter_steps.core.step import log
from shunter_steps.data.store import clear_store


@dataclass(frozen=True)
class CachedTokens:
    folder: Path
    entry: Entry | None

    def restore(self, of: str) -> bool:
        """Otherwise the folder is left empty."""
        clear_store(self.folder)
        cache_use.was_hit = False
        if self.entry and self.entry.files():
            self.entry.restore(self.folder)
            cache_use.was_hit = True
            log.info("Took the tokens of %s from the cache", of)
        return cache_use.was_hit

    def keep(self, label: str) -> None:
        if self.entry:
            self.entry.keep(self.folder, self.names(), label)

    def names(self) -> list[str]:
        files = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        return [str(path.relative_to(self.folder)) for path in files]


@contextmanager
def cached_tokens(
    folder: Path, cache: Cache | None, key: Callable[[], str]
) -> Iterator[CachedTokens]:
    """`key` may read all of the data, so it is not asked without a cache."""
    with cache.entry("tokens", key()) if cache else nullcontext() as entry:
        yield CachedTokens(folder, entry)
