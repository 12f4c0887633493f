"""Brings the files that a job needs from an address, unless the cache has them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunter.api.uris import HubUri, S3Uri, parse_uri
from shunter.protocol.cache import key_of
from shunter_steps.core.cache import Cache, Entry
from shunter_steps.core.downloads import staging
from shunter_steps.core.step import StepError, log
from shunter_steps.storage.certificates import shared_ca_bundle
from shunter_steps.storage.fetching import fetch_all
from shunter_steps.storage.file_source import FileSource
from shunter_steps.storage.listing import OutOfReach, list_files
from shunter_steps.storage.selection import (
    check_paths,
    is_companion,
    model_files,
    without_ignored,
)
from shunter_steps.storage.source import RemoteFile, Source

_ATTEMPTS_BEFORE_THE_CACHE = 3


def download(address: str, kind: str, folder: Path, cache: Cache | None) -> bool:
    """`kind` is dataset, model, or tokenizer: a model without its weights. True if cached."""
    with shared_ca_bundle():
        return _Download(open_source(address, kind, folder), address, kind, folder, cache).run()


def open_source(text: str, kind: str, folder: Path) -> Source:
    # Each client takes a while to import, and the Hub's reads its settings as it does.
    address = parse_uri(text, f"spec.initializer.{kind}.storageUri")
    if isinstance(address, HubUri):
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from shunter_steps.storage.hub_source import HubSource

        return HubSource(address, "dataset" if kind == "dataset" else "model")
    if isinstance(address, S3Uri):
        from shunter_steps.storage.s3_source import S3Source

        return S3Source(address)
    return FileSource(address, folder)


@dataclass(frozen=True)
class _Download:
    source: Source
    address: str
    kind: str
    folder: Path
    cache: Cache | None

    def run(self) -> bool:
        last = self.cache.recall(self._request) if self.cache else {}
        listed = list_files(self.source, last, _ATTEMPTS_BEFORE_THE_CACHE)
        if isinstance(listed, OutOfReach):
            self._restore_last(last, listed.error)
            return True
        files = self._chosen(listed)
        origin = {"address": self.address, **self.source.origin()}
        if not self.cache or not all(file.content for file in files):
            self._fetch(files, origin)
            return False
        key = key_of(sorted((file.path, file.size, file.content) for file in files))
        with self.cache.entry("downloads", key) as entry:
            if not (was_cached := self._restore(entry, origin)):
                self._fetch(files, origin)
                entry.keep(self.folder, [file.path for file in files], self.address)
        self.cache.remember(self._request, {"key": key, "origin": origin})
        return was_cached

    @property
    def _ignored(self) -> str:
        return os.environ.get("IGNORE_PATTERNS", "")

    @property
    def _request(self) -> str:
        return key_of(self.source.server, self.address, self.kind, self._ignored)

    def _restore_last(self, last: dict[str, Any], outage: StepError) -> None:
        assert self.cache
        with self.cache.entry("downloads", last["key"]) as entry:
            if not self._restore(entry, last["origin"]):
                raise outage
        if not self.source.is_pinned:
            log.warning("HF_HUB_OFFLINE is set, so the cached copy may be out of date")

    def _chosen(self, listed: list[RemoteFile]) -> list[RemoteFile]:
        if not (files := without_ignored(listed, self._ignored)):
            cause = "IGNORE_PATTERNS leaves no file of" if listed else "there are no files in"
            raise StepError(f"{cause} {self.address}")
        if self.kind == "model" and not self.source.names_one_file:
            files = model_files(files, self.address)
        if self.kind == "tokenizer" and not self.source.names_one_file:
            files = [file for file in files if is_companion(file.path)]
        check_paths(files)
        return files

    def _restore(self, entry: Entry, origin: dict[str, Any]) -> bool:
        if not (names := entry.files()):
            return False
        with staging(self.folder, names, origin) as stage:
            entry.restore(stage)
        log.info("Took %d file(s) of %s from the cache", len(names), self.address)
        return True

    def _fetch(self, files: Sequence[RemoteFile], origin: dict[str, Any]) -> None:
        log.info("Fetching %d file(s) from %s", len(files), self.address)
        with staging(self.folder, [file.path for file in files], origin) as stage:
            fetch_all(self.source, files, stage)
