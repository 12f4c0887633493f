"""Token shards in S3, for jobs that share no claim. An entry counts once its list is there."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from shunter.api.names import CREDENTIALS_PREFIX
from shunter.api.uris import S3Uri, parse_uri
from shunter.protocol.cache import FORMAT_VERSION, RECORD
from shunter_steps.core.step import StepError, log
from shunter_steps.storage.retries import DOWNLOAD_RETRIES, with_retries
from shunter_steps.storage.selection import check_paths
from shunter_steps.storage.source import RemoteFile
from shunter_steps.storage.variables import settings_under

if TYPE_CHECKING:
    from shunter_steps.storage.to_s3 import S3Destination

T = TypeVar("T")


def restore_from_bucket(cache: str | None, key: str, folder: Path) -> bool:
    if not cache or not (record := _patiently(lambda: _entry(cache, key).read(RECORD))):
        return False
    entry, names = _entry(cache, key), json.loads(record)["files"]
    check_paths([RemoteFile(name, name, None) for name in names])
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _patiently(partial(entry.download, name, folder / name))
    log.info("Took the tokens from the cache at %s", cache)
    return True


def save_to_bucket(cache: str | None, key: str, folder: Path, names: Sequence[str]) -> None:
    if not cache:
        return
    entry = _entry(cache, key)
    record = json.dumps({"format_version": FORMAT_VERSION, "files": names}).encode()
    try:
        if not _patiently(lambda: entry.read(RECORD)):
            _patiently(lambda: entry.upload({name: folder / name for name in names}, []))
            _patiently(lambda: entry.write(RECORD, record))
    except StepError as error:
        log.warning("Warning: could not add the tokens to dataset.cache: %s", error)


def _address(cache: str, key: str) -> S3Uri:
    address = parse_uri(cache, "dataset.cache")
    assert isinstance(address, S3Uri)
    return S3Uri(address.bucket, f"{address.key.rstrip('/')}/{key}".lstrip("/"))


def _entry(cache: str, key: str) -> "S3Destination":
    from shunter_steps.storage.to_s3 import S3Destination  # boto3 takes a while to import

    return S3Destination(_address(cache, key))


def _patiently(attempt: Callable[[], T]) -> T:
    with settings_under(CREDENTIALS_PREFIX):
        return with_retries(attempt, DOWNLOAD_RETRIES)
