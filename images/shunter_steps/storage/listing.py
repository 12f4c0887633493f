"""A source's list of files, and what stands in for it while the source is out of reach."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from shunter.protocol.cache import key_of
from shunter_steps.core.cache import Cache
from shunter_steps.core.step import StepError, log
from shunter_steps.storage.retries import (
    DOWNLOAD_RETRIES,
    Offline,
    TransientError,
    Unreachable,
    with_retries,
)
from shunter_steps.storage.source import RemoteFile, Source


@dataclass(frozen=True)
class OutOfReach:
    error: StepError


def list_files(
    source: Source, last: Mapping[str, Any], most_attempts: int | None = None
) -> list[RemoteFile] | OutOfReach:
    """List a source's files, or say that `last`, what the cache remembers of it, may stand in.

    It may if the URI pins a commit, or in offline mode. Any other URI may hold something else
    by now, so its outage is raised.
    """
    attempts, is_known = count(1), bool(last) and source.is_pinned

    def attempt() -> list[RemoteFile]:
        try:
            return source.list_files()
        except Unreachable as error:
            if is_known and next(attempts) == most_attempts:
                raise Offline(str(error)) from None
            raise

    try:
        return with_retries(attempt, DOWNLOAD_RETRIES)
    except (TransientError, Offline) as error:
        if is_known or (last and isinstance(error, Offline)):
            return OutOfReach(error)
        if last and source.server == "hub":
            fix = "To use the cached copy, which may be out of date, set HF_HUB_OFFLINE=1"
            raise StepError(f"{error}. {fix}") from None
        raise


def corpus_listing(
    source: Source, address: str, cache: Cache | None
) -> tuple[list[RemoteFile], dict[str, Any]]:
    """List the files and their origin. With the last list, the cache may still have the tokens."""
    request = key_of(source.server, address, "corpus")
    last = cache.recall(request) if cache else {}
    if isinstance(listed := list_files(source, last), OutOfReach):
        log.warning("Going by the last list of the corpus's files: %s", listed.error)
        return [RemoteFile(**file) for file in last["files"]], last["origin"]
    if cache:
        cache.remember(request, {"files": list(map(asdict, listed)), "origin": source.origin()})
    return listed, source.origin()
