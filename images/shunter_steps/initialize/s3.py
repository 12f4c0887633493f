"""`s3://` addresses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from boto3.exceptions import RetriesExceededError
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials

from shunter.api.addresses import S3Address
from shunter_steps.initialize.source import RemoteFile, TransientError
from shunter_steps.step import StepError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CREDENTIALS_FIX = (
    "give the step a service account with an AWS role, or a secretRef with "
    "ACCESS_KEY_ID and SECRET_ACCESS_KEY"
)


class S3Source:
    def __init__(self, address: S3Address) -> None:
        self._address = address
        self._name = f"s3://{address.bucket}/{address.key}"
        self.names_one_file = False
        self._client: S3Client

    def list_files(self) -> list[RemoteFile]:
        bucket, key = self._address.bucket, self._address.key
        with self._explained():
            self._client = _connect()
            if (size := self._object_size()) is not None:
                self.names_one_file = True
                return [RemoteFile(PurePosixPath(key).name, key, size)]
            # With the slash, models/llama does not take in models/llama-70b.
            prefix = key.rstrip("/") + "/" if key else ""
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=bucket, Prefix=prefix
            )
            files = [
                RemoteFile(entry["Key"].removeprefix(prefix), entry["Key"], entry["Size"])
                for page in pages
                for entry in page.get("Contents", [])
                if not entry["Key"].endswith("/")
            ]
        if not files:
            raise StepError(f"there is nothing at {self._name}; check the prefix")
        return files

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        with self._explained():
            self._client.download_file(self._address.bucket, file.key, str(stage / file.path))

    def origin(self) -> dict[str, Any]:
        return {}

    def _object_size(self) -> int | None:
        if not self._address.key or self._address.key.endswith("/"):
            return None
        try:
            head = self._client.head_object(Bucket=self._address.bucket, Key=self._address.key)
        except exceptions.ClientError as error:
            if _status(error) >= 500:
                raise
            return None  # a refusal of HEAD has no body; the listing will say why
        # Some servers answer for a folder as if it were an empty object.
        return head["ContentLength"] or None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error) from None
        except exceptions.SSLError as error:
            raise StepError(
                f"the S3 server's certificate is not trusted; set AWS_CA_BUNDLE to your CA bundle "
                f"({error})"
            ) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise TransientError(f"{error}; check the network, ENDPOINT and HTTPS_PROXY") from None
        except RetriesExceededError:
            raise TransientError(
                f"the connection keeps dropping while reading {self._name}"
            ) from None
        except exceptions.BotoCoreError as error:
            raise StepError(f"cannot read {self._name}: {error}") from None

    def _refusal(self, error: exceptions.ClientError) -> StepError:
        code = error.response.get("Error", {}).get("Code", "")
        if code == "NoSuchBucket":
            return StepError(f"bucket {self._address.bucket} does not exist; check its name")
        if _status(error) in (401, 403):
            return StepError(f"access to {self._name} was refused ({code}); {_CREDENTIALS_FIX}")
        kind = TransientError if _status(error) >= 500 or _status(error) == 429 else StepError
        return kind(f"cannot read {self._name}: {error.operation_name} answered {code}")


def _status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _setting(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _connect() -> "S3Client":
    """Kubeflow's variables where they are set, and AWS's default chain otherwise."""
    core = botocore.session.get_session()
    session = boto3.Session(
        aws_access_key_id=_setting("ACCESS_KEY_ID"),
        aws_secret_access_key=_setting("SECRET_ACCESS_KEY"),
        region_name=_setting("REGION") or _setting("AWS_REGION"),
        botocore_session=core,
    )
    credentials = session.get_credentials()
    if role := _setting("ROLE_ARN"):
        if credentials is None:
            raise StepError(f"ROLE_ARN is set, but nothing can assume it; {_CREDENTIALS_FIX}")
        fetcher = AssumeRoleCredentialFetcher(core.create_client, credentials, role)
        # A large download outlasts one set of temporary keys, and botocore has no public setter.
        core._credentials = DeferredRefreshableCredentials(  # type: ignore[attr-defined]
            fetcher.fetch_credentials, "assume-role"
        )
    endpoint = _setting("ENDPOINT")
    config = Config(
        signature_version=None if credentials else UNSIGNED,  # a public bucket needs none
        retries={"total_max_attempts": 1},  # the initializer retries, and says so
        connect_timeout=15,
        max_pool_connections=40,
    )
    url = endpoint if not endpoint or "://" in endpoint else f"https://{endpoint}"
    return session.client("s3", endpoint_url=url, config=config)
