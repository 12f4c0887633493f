"""A prefix in S3, for results, checkpoints or tokens."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from botocore.exceptions import ClientError

from shunter.api.uris import S3Uri
from shunter_steps.core.step import ProgressLog, StepError
from shunter_steps.storage.destination import (
    MARKER,
    UPLOAD_PREFIX,
    Conflict,
    LocalFile,
    StoredFile,
    sha256_of,
)
from shunter_steps.storage.s3 import S3Place, http_status

_PART_BYTES, _COPIED_PART_BYTES, _MOST_PARTS, _THREADS = 8 * 2**20, 64 * 2**20, 10_000, 10
_PERMIT, _IN_FLIGHT = "permit", "in-flight"
_UNSUPPORTED = (400, 501)
_ACTIONS = {
    "ListObjectsV2": "ListBucket",
    "DeleteObject": "DeleteObject",
    "AbortMultipartUpload": "AbortMultipartUpload",
}


class S3Destination(S3Place):
    keeps_history = False
    _attempts = 3  # a file has hundreds of parts, and one lost part would restart it

    def __init__(self, address: S3Uri) -> None:
        super().__init__(address)
        self._sent: dict[str, int] = {}

    def open(self) -> None:
        pass

    def read(self, name: str) -> bytes | None:
        with self._explained():
            try:
                answer = self._client.get_object(
                    Bucket=self._address.bucket, Key=self._prefix + name
                )
            except ClientError as error:
                # Without the right to list, S3 calls a missing object forbidden.
                if http_status(error) in (403, 404):
                    return None
                raise
            return answer["Body"].read()

    def write(self, name: str, content: bytes) -> None:
        with self._explained():
            self._client.put_object(
                Bucket=self._address.bucket, Key=self._prefix + name, Body=content
            )

    def delete(self, name: str) -> None:
        with self._explained():
            self._client.delete_object(**self._object(name))

    def files_in(self, directory: str) -> dict[str, StoredFile]:
        return self._listing("" if directory == "." else f"{directory}/", delimiter="/")

    def sha256(self, name: str) -> str:
        with self._explained():
            body = self._client.get_object(**self._object(name))["Body"]
            return sha256_of(body.iter_chunks(_PART_BYTES))

    def discard_uploads(self, prefix: str) -> None:
        self._discard(prefix)

    def new_upload(self, name: str, files: Mapping[str, LocalFile]) -> "S3Upload":
        return S3Upload(self._address, name, files)

    def sizes(self) -> dict[str, int]:
        return {name: file.size for name, file in self._listing("").items()}

    def download(self, name: str, target: Path) -> None:
        with self._explained():
            self._client.download_file(self._address.bucket, self._prefix + name, str(target))

    def name_of(self, result: PurePosixPath) -> str:
        return str(result)

    def upload(self, files: Mapping[str, Path], stale: Sequence[str]) -> None:
        sizes = {name: path.stat().st_size for name, path in files.items()}
        progress = ProgressLog(sum(sizes.values()), "bytes")
        with self._explained():
            for name, path in files.items():
                if name not in self._sent:
                    self._client.upload_file(str(path), self._address.bucket, self._prefix + name)
                    self._sent[name] = sizes[name]
                    progress.report(sum(self._sent.values()))
            for name in stale:
                self._client.delete_object(Bucket=self._address.bucket, Key=self._prefix + name)

    def _object(self, name: str) -> dict[str, Any]:
        return {"Bucket": self._address.bucket, "Key": self._prefix + name}

    def _listing(self, prefix: str, delimiter: str = "") -> dict[str, StoredFile]:
        options: dict[str, Any] = {"Delimiter": delimiter} if delimiter else {}
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._address.bucket, Prefix=self._prefix + prefix, **options
            )
            entries = [entry for page in pages for entry in page.get("Contents", [])]
        return {
            entry["Key"].removeprefix(self._prefix): StoredFile(
                entry["Size"], etag=entry.get("ETag", "").strip('"')
            )
            for entry in entries
            if not entry["Key"].endswith("/")
        }

    def _discard(self, prefix: str, but: str = "") -> None:
        """See S3Upload for the order."""
        uploads = {name.partition("/")[0] for name in self._listing(prefix)} - {but}
        for upload in sorted(uploads):
            self.delete(f"{upload}/{_PERMIT}")
            if in_flight := self.read(f"{upload}/{_IN_FLIGHT}"):
                self._abort(**json.loads(in_flight))
            for name in self._listing(f"{upload}/"):
                self.delete(name)

    def _abort(self, name: str, upload_id: str) -> None:
        with self._explained():
            try:
                self._client.abort_multipart_upload(**self._object(name), UploadId=upload_id)
            except ClientError as error:
                if http_status(error) != 404:  # it was completed, or aborted already
                    raise

    def _refusal(self, error: ClientError) -> StepError:
        if _code(error) == "AccessDenied" and (action := _ACTIONS.get(error.operation_name)):
            return StepError(f"{super()._refusal(error)}. They must allow s3:{action}")
        return super()._refusal(error)


class S3Upload(S3Destination):
    """An export that writes only by multipart uploads, which another export can abort.

    It creates its permit before it looks for other exports, so of two at least one sees the
    other. For each file it records the upload's ID, and then checks that its permit is still
    there. Whoever fences it off deletes the permit, and then aborts the recorded upload. That
    takes no conditional write, which some stores ignore.

    S3 lets a deletion win over an upload that began before it. So the large files of a
    replacement wait under other keys, and are copied within the store after the deletions.
    """

    def __init__(self, address: S3Uri, name: str, files: Mapping[str, LocalFile]) -> None:
        super().__init__(address)
        self._own, self._files = name, files
        self._staged: dict[str, str] = {}
        self._replacing = False
        self._progress = ProgressLog(sum(file.size for file in files.values()), "bytes")

    def transfer(self, replacing: bool) -> None:
        self._replacing = replacing
        self.write(f"{self._own}/{_PERMIT}", b"{}")
        for number, (name, file) in enumerate(self._files.items()):
            if replacing and file.size > _PART_BYTES and name not in self._staged:
                with self._explained():
                    key = f"{self._own}/{number}"
                    self._client.upload_file(str(file.path), **self._object(key))
                self._staged[name] = key
                self._count(name, file.size)

    def fence_others(self) -> None:
        self._check_permit()
        self._discard(UPLOAD_PREFIX, but=self._own)

    def begin(self, marker: bytes) -> None:
        with self._fenced():
            self._put(MARKER, len(marker), lambda offset, size: marker[offset : offset + size])

    commit = begin

    def remove(self, name: str, listed: StoredFile) -> None:
        """Nothing can abort a deletion, so it names the content that it means."""
        if not self._replacing:
            raise self._conflict()
        self._check_permit()
        with self._fenced():
            try:
                self._client.delete_object(**self._object(name), IfMatch=f'"{listed.etag}"')
            except ClientError as error:
                if http_status(error) in _UNSUPPORTED:
                    self.delete(name)
                elif http_status(error) != 404:
                    raise

    def publish(self, name: str) -> str:
        file = self._files[name]
        with self._fenced():
            if name in self._staged:
                try:
                    return self._copy(name, file.size)
                except ClientError as error:
                    if http_status(error) not in (*_UNSUPPORTED, 404):
                        raise
            etag = self._put(name, file.size, file.read)
        self._count(name, file.size)
        return etag

    def discard(self) -> None:
        self._discard(f"{self._own}/")

    def _put(self, name: str, size: int, read: Callable[[int, int], bytes]) -> str:
        # As in boto3's own uploads. Object Lock requires a checksum.
        policy = getattr(self._client.meta.config, "request_checksum_calculation", None)
        options: dict[str, Any] = (
            {"ChecksumAlgorithm": "CRC32"} if policy == "when_supported" else {}
        )

        def send_part(part: dict[str, Any], offset: int, length: int) -> dict[str, Any]:
            answer = dict(self._client.upload_part(**part, Body=read(offset, length), **options))
            kept = ["ETag", *(["ChecksumCRC32"] if options else [])]
            return {key: answer[key] for key in kept if key in answer}

        return self._multipart(name, size, _PART_BYTES, send_part, options)

    def _copy(self, name: str, size: int) -> str:
        source: Any = self._object(self._staged[name])

        def copy_part(part: dict[str, Any], offset: int, length: int) -> dict[str, Any]:
            span = f"bytes={offset}-{offset + length - 1}"
            answer = self._client.upload_part_copy(**part, CopySource=source, CopySourceRange=span)
            return {"ETag": answer["CopyPartResult"]["ETag"]}

        return self._multipart(name, size, _COPIED_PART_BYTES, copy_part, {})

    def _multipart(
        self,
        name: str,
        size: int,
        part_bytes: int,
        send_part: Callable[[dict[str, Any], int, int], dict[str, Any]],
        options: dict[str, Any],
    ) -> str:
        where, part_bytes = self._object(name), max(part_bytes, size // _MOST_PARTS + 1)
        upload_id = self._client.create_multipart_upload(**where, **options)["UploadId"]

        def send(number: int, offset: int) -> Any:
            part = where | {"UploadId": upload_id, "PartNumber": number}
            return {"PartNumber": number} | send_part(part, offset, min(part_bytes, size - offset))

        pool = ThreadPoolExecutor(_THREADS)
        try:
            in_flight = {"name": name, "upload_id": upload_id}
            self.write(f"{self._own}/{_IN_FLIGHT}", json.dumps(in_flight).encode())
            self._check_permit()
            parts = list(pool.map(send, count(1), range(0, size or 1, part_bytes)))
            answer = self._client.complete_multipart_upload(
                **where, UploadId=upload_id, MultipartUpload={"Parts": parts}
            )
        except BaseException:
            pool.shutdown(cancel_futures=True)
            with suppress(StepError):
                self._abort(name, upload_id)
            raise
        pool.shutdown()
        return answer.get("ETag", "").strip('"')

    def _count(self, name: str, size: int) -> None:
        self._sent[name] = size
        self._progress.report(sum(self._sent.values()))

    def _check_permit(self) -> None:
        if self.read(f"{self._own}/{_PERMIT}") is None:
            raise self._conflict()

    def _conflict(self) -> Conflict:
        return Conflict(f"another export is writing to {self._name}")

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        with self._explained():
            try:
                yield
            except ClientError as error:
                if _code(error) == "NoSuchUpload" or http_status(error) in (409, 412):
                    raise self._conflict() from None
                raise


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")
