"""A connection to an `s3://` address, whose failures name their fix."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import boto3
import botocore.session
from boto3.exceptions import RetriesExceededError, S3UploadFailedError
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials

from shunter.api.uris import S3Uri
from shunter_steps.core.step import StepError
from shunter_steps.storage.retries import TransientError, Unreachable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CREDENTIALS_FIX = (
    "give the step a service account with an AWS role, or a Secret with "
    "ACCESS_KEY_ID and SECRET_ACCESS_KEY"
)


class S3Place:
    _attempts = 1  # of each request. The step retries too, and says so

    def __init__(self, address: S3Uri) -> None:
        self._address = address
        self._clients: dict[str | None, S3Client] = {}
        self._name = f"s3://{address.bucket}/{address.key}"
        # With the slash, models/llama does not take in models/llama-70b.
        self._prefix = address.key.rstrip("/") + "/" if address.key else ""

    @property
    def _client(self) -> "S3Client":
        # A client reads the bundle for each new connection, and ours are temporary files.
        if (bundle := _setting("AWS_CA_BUNDLE")) not in self._clients:
            self._clients = {bundle: _connect(self._attempts)}
        return self._clients[bundle]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error) from None
        except S3UploadFailedError as error:
            raise self._refusal(cast(exceptions.ClientError, error.__context__)) from None
        except exceptions.SSLError as error:
            raise StepError(
                f"the S3 server's certificate is not trusted; set AWS_CA_BUNDLE to your CA bundle "
                f"({error})"
            ) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise Unreachable(f"{error}; check the network, ENDPOINT and HTTPS_PROXY") from None
        except RetriesExceededError:
            raise TransientError(
                f"the connection keeps dropping while reading {self._name}"
            ) from None
        except exceptions.BotoCoreError as error:
            raise StepError(f"cannot use {self._name}: {error}") from None

    def _refusal(self, error: exceptions.ClientError) -> StepError:
        code = error.response.get("Error", {}).get("Code", "")
        if code == "NoSuchBucket":
            return StepError(f"bucket {self._address.bucket} does not exist; check its name")
        if http_status(error) in (401, 403):
            return StepError(f"access to {self._name} was refused ({code}); {_CREDENTIALS_FIX}")
        kind = (
            TransientError if http_status(error) >= 500 or http_status(error) == 429 else StepError
        )
        return kind(f"cannot use {self._name}: {error.operation_name} answered {code}")


def http_status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _setting(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _connect(attempts: int) -> "S3Client":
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
        # A large transfer outlasts one set of temporary keys, and botocore has no public setter.
        core._credentials = DeferredRefreshableCredentials(  # type: ignore[attr-defined]
            fetcher.fetch_credentials, "assume-role"
        )
    endpoint = _setting("ENDPOINT")
    config = Config(
        signature_version=None if credentials else UNSIGNED,  # a public bucket needs none
        retries={"total_max_attempts": attempts},
        connect_timeout=15,
        max_pool_connections=40,
    )
    url = endpoint if not endpoint or "://" in endpoint else f"https://{endpoint}"
    return session.client("s3", endpoint_url=url, config=config)
