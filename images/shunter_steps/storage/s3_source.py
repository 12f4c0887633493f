"""`s3://` addresses."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from botocore.exceptions import ClientError

from shunter_steps.core.step import StepError
from shunter_steps.storage.ranges import ranged_file
from shunter_steps.storage.s3 import S3Place, http_status
from shunter_steps.storage.source import RemoteFile


class S3Source(S3Place):
    names_one_file = False
    is_pinned = False

    @property
    def server(self) -> str:
        names = ("ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        return next(filter(None, map(os.environ.get, names)), "aws")

    def list_files(self) -> list[RemoteFile]:
        with self._explained():
            if file := self._one_object():
                self.names_one_file = True
                return [file]
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._address.bucket, Prefix=self._prefix
            )
            files = [
                RemoteFile(key.removeprefix(self._prefix), key, entry["Size"], entry.get("ETag"))
                for page in pages
                for entry in page.get("Contents", [])
                if not (key := entry["Key"]).endswith("/")
            ]
        if not files:
            raise StepError(f"there is nothing at {self._name}; check the prefix")
        return files

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        with self._explained():
            self._client.download_file(self._address.bucket, file.key, str(stage / file.path))

    def open(self, file: RemoteFile) -> BinaryIO:
        def fetch(span: str) -> bytes:
            with self._explained():
                return self._client.get_object(
                    Bucket=self._address.bucket, Key=file.key, Range=span
                )["Body"].read()

        return ranged_file(file.size or 0, fetch)

    def origin(self) -> dict[str, Any]:
        return {}

    def _one_object(self) -> RemoteFile | None:
        if not (key := self._address.key) or key.endswith("/"):
            return None
        try:
            head = self._client.head_object(Bucket=self._address.bucket, Key=key)
        except ClientError as error:
            if http_status(error) >= 500:
                raise
            return None  # a refusal of HEAD has no body; the listing will say why
        file = RemoteFile(PurePosixPath(key).name, key, head["ContentLength"], head.get("ETag"))
        return file if file.size else None  # some servers show a folder as an empty object
