"""Access to `hf://`, `s3://` and `file://` URIs through one `Storage` interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

from shunter.api.names import CREDENTIALS_PREFIX
from shunter.api.uris import parse_uri
from shunter_steps.core.step import StepError
from shunter_steps.storage.base import Storage
from shunter_steps.storage.credentials import DOWNLOAD_RETRIES, Credentials

# Imported on first use: the clients load slowly, and some training images lack the Hub's.
STORES = {
    "file": "shunter_steps.storage.file:FileStorage",
    "hf": "shunter_steps.storage.hub:HubStorage",
    "s3": "shunter_steps.storage.s3:S3Storage",
}


@contextmanager
def open_storage(
    uri: str,
    credentials: Credentials,
    *,
    field: str = "",
    retry_variable: str = DOWNLOAD_RETRIES,
    is_dataset: bool = False,
) -> Iterator[Storage]:
    """Connect to a URI. `field` names its origin in the error for an invalid URI."""
    parsed = parse_uri(uri, field)
    store = resolve_name(STORES[uri.strip().partition("://")[0].lower()])
    storage: Storage = store(parsed, credentials, credentials.retries(retry_variable), is_dataset)
    with storage.connect():
        yield storage


@contextmanager
def open_annotated(uri: str, annotation: str, retry_variable: str) -> Iterator[Storage]:
    """Connect to an annotation's URI with `shunter/credentials`. Errors name the annotation."""
    credentials = Credentials.from_environment(CREDENTIALS_PREFIX)
    try:
        with open_storage(
            uri, credentials, field=annotation, retry_variable=retry_variable
        ) as storage:
            yield storage
    except StepError as error:
        raise StepError(f"{annotation}: {error}") from None
