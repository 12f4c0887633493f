"""The store for `s3://` URIs. Each request is retried alone, so a failure costs one part."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from botocore import exceptions

from shunter.api.uris import S3Uri
from shunter_steps.core.step import ProgressLog, StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.aws import CREDENTIALS_FIX, s3_client
from shunter_steps.storage.base import (
    MARKER,
    UPLOAD_PREFIX,
    Conflict,
    LocalFile,
    RemoteFile,
    Snapshot,
    Storage,
    Transaction,
    TransientError,
    check_length,
    open_ranges,
    range_header,
    retried,
)

_PART_BYTES, _COPIED_PART_BYTES, _MAX_PARTS, _THREADS = 8 * 2**20, 64 * 2**20, 10_000, 10
_PERMIT, _IN_FLIGHT = "permit", "in-flight"
_UNSUPPORTED = (400, 501)
# S3 sends these with status 400 or, for a copy that fails late, 200.
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "InternalError", "SlowDown")
_IAM_ACTIONS = {
    "ListObjectsV2": "ListBucket",
    "DeleteObject": "DeleteObject",
    "AbortMultipartUpload": "AbortMultipartUpload",
}


class _Refused(StepError):
    status = 0


class _RefusedAsConflict(_Refused, Conflict):
    pass


class S3Storage(Storage):
    """A prefix or an object in S3, or in an S3-compatible store."""

    uri: S3Uri

    @property
    def server(self) -> str:
        names = ("ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        return next(filter(None, map(self.credentials.get, names)), "aws")

    @contextmanager
    def connect(self) -> Iterator[None]:
        self._name = f"s3://{self.uri.bucket}/{self.uri.key}"
        # With the slash, models/llama does not match models/llama-70b.
        self.prefix = self.uri.key.rstrip("/") + "/" if self.uri.key else ""
        with self.credentials.ca_bundle() as bundle:
            with self.translate_errors():
                self._client = s3_client(self.credentials, bundle)
            config = self._client.meta.config
            self._uses_crc = config.request_checksum_calculation != "when_required"
            yield

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error) from None
        except exceptions.SSLError as error:
            if "CERTIFICATE" not in str(error) and "hostname" not in str(error):
                raise TransientError(f"TLS failed for {self._name} ({error})") from None
            problem = "the S3 server's certificate is not trusted"
            raise StepError(f"{problem}; set AWS_CA_BUNDLE to your CA bundle ({error})") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise TransientError(f"{error}; check the network, ENDPOINT and HTTPS_PROXY") from None
        except (exceptions.IncompleteReadError, exceptions.FlexibleChecksumError) as error:
            raise TransientError(f"a transfer from {self._name} was damaged ({error})") from None
        except exceptions.BotoCoreError as error:
            raise StepError(f"cannot use {self._name}: {error}") from None

    def snapshot(self, target: Path) -> Snapshot:
        if (key := self.uri.key) and not key.endswith("/"):
            with suppress(_Refused):  # an answer to HEAD has no body; the listing will say why
                file = self._head(PurePosixPath(key).name, key)
                if file.size:  # some servers show a directory as an empty object
                    return Snapshot([file], is_one_file=True)
        if not (files := self.list()):
            raise StepError(f"there is nothing at {self._name}; check the prefix")
        return Snapshot([*files.values()])

    def list(self, directory: str = ".", *, recursive: bool = True) -> dict[str, RemoteFile]:
        return self._list("" if directory == "." else f"{directory}/", recursive)

    def stat(self, name: str) -> RemoteFile | None:
        with _ignoring(404):
            return self._head(name, self.prefix + name)
        return None

    def read(self, name: str) -> bytes | None:
        with _ignoring(403, 404):  # without the right to list, S3 calls a missing object forbidden
            return self._get(self.prefix + name)
        return None

    def open(self, file: RemoteFile) -> BinaryIO:
        return open_ranges(file, self._get)

    def download(self, file: RemoteFile, target: Path) -> None:
        (draft := target.with_name(f".{target.name}.partial")).write_bytes(b"")
        try:
            if (file.size or 0) <= _PART_BYTES:
                self._save(file, draft, None)
            else:
                file = self._head(file.path, file.key)  # its ETag ties all parts to one version
                with ThreadPoolExecutor(_THREADS) as pool:
                    spans = _spans(file.size or 0, _PART_BYTES)
                    list(pool.map(partial(self._save, file, draft), spans))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def create(self, workspace: Workspace) -> None:
        """A prefix exists as soon as it has an object."""

    def upload(self, name: str, source: Path | bytes) -> None:
        if isinstance(source, Path) and (size := source.stat().st_size) > _PART_BYTES:
            self.put_parts(name, size, LocalFile(source, size).read)
        else:
            body = source.read_bytes() if isinstance(source, Path) else source
            self.request("put_object", name, **self._with_checksum(body))

    def delete(self, name: str) -> None:
        with _ignoring(404):  # AWS answers 204 for a missing object, but GCS 404
            self.request("delete_object", name)

    def transaction(self, name: str, files: Mapping[str, LocalFile]) -> "S3Transaction":
        return S3Transaction(self, name, files)

    def abort_transactions(self, prefix: str, but: str = "") -> None:
        """Abort all except `but`. S3Transaction explains the order of the requests."""
        for transaction in sorted({name.partition("/")[0] for name in self._list(prefix)} - {but}):
            self.delete(f"{transaction}/{_PERMIT}")
            if in_flight := self.read(f"{transaction}/{_IN_FLIGHT}"):
                self._abort(**json.loads(in_flight))
            for name in self.list(transaction):
                self.delete(name)

    @retried
    def request(self, operation: str, name: str, **parameters: Any) -> Any:
        """Call one of the client's operations on one object."""
        call = getattr(self._client, operation)
        return call(Bucket=self.uri.bucket, Key=self.prefix + name, **parameters)

    def put_parts(
        self,
        name: str,
        size: int,
        read: Callable[[int, int], bytes],
        on_start: Callable[[str, str], None] | None = None,
    ) -> str:
        """Write an object by a multipart upload, and return its ETag."""
        options = {"ChecksumAlgorithm": "CRC32"} if self._uses_crc else {}
        kept = ["ETag", "ChecksumCRC32"] if self._uses_crc else ["ETag"]

        def send(span: range, **part: Any) -> dict[str, Any]:
            body = self._with_checksum(read(span.start, len(span)))
            answer = self.request("upload_part", name, **part, **body, **options)
            return {key: answer[key] for key in kept if key in answer}

        return self._multipart(name, _spans(size, _PART_BYTES), send, on_start, options)

    def copy_parts(
        self, name: str, size: int, source: str, on_start: Callable[[str, str], None]
    ) -> str:
        """Copy the object `source` within the store, and return the copy's ETag."""

        def send(span: range, **part: Any) -> dict[str, Any]:
            part["CopySource"] = {"Bucket": self.uri.bucket, "Key": self.prefix + source}
            part["CopySourceRange"] = range_header(span)
            answer = self.request("upload_part_copy", name, **part)
            return {"ETag": answer["CopyPartResult"]["ETag"]}

        return self._multipart(name, _spans(size, _COPIED_PART_BYTES), send, on_start, {})

    def conflict(self) -> _RefusedAsConflict:
        return _RefusedAsConflict(f"another writer is changing {self._name}")

    def _multipart(
        self,
        name: str,
        spans: Iterator[range],
        send_part: Callable[..., dict[str, Any]],
        on_start: Callable[[str, str], None] | None,
        options: dict[str, str],
    ) -> str:
        """`on_start` gets the name and the upload's ID before any part is sent."""
        upload_id = self.request("create_multipart_upload", name, **options)["UploadId"]

        def send(number: int, span: range) -> dict[str, Any]:
            return {"PartNumber": number} | send_part(span, UploadId=upload_id, PartNumber=number)

        try:
            if on_start:
                on_start(name, upload_id)
            with ThreadPoolExecutor(_THREADS) as pool:
                parts = {"Parts": list(pool.map(send, count(1), spans))}
            answer = self.request(
                "complete_multipart_upload", name, UploadId=upload_id, MultipartUpload=parts
            )
        except BaseException:
            with suppress(StepError), self.limit_retries(1):
                self._abort(name, upload_id)
            raise
        return str(answer.get("ETag", "")).strip('"')

    def _abort(self, name: str, upload_id: str) -> None:
        with _ignoring(404):  # it is already complete or aborted
            self.request("abort_multipart_upload", name, UploadId=upload_id)

    def _with_checksum(self, body: bytes) -> dict[str, Any]:
        """Without botocore's CRC32, MD5 guards the transfer. Object Lock requires one of them."""
        if self._uses_crc:
            return {"Body": body}
        digest = hashlib.md5(body, usedforsecurity=False).digest()
        return {"Body": body, "ContentMD5": base64.b64encode(digest).decode()}

    @retried
    def _list(self, prefix: str, recursive: bool = True) -> dict[str, RemoteFile]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self.uri.bucket,
            Prefix=self.prefix + prefix,
            **({} if recursive else {"Delimiter": "/"}),
        )
        files = (
            RemoteFile(key.removeprefix(self.prefix), key, entry["Size"], entry.get("ETag"))
            for page in pages
            for entry in page.get("Contents", [])
            if not (key := entry["Key"]).endswith("/")
        )
        return {file.path: file for file in files}

    @retried
    def _head(self, name: str, key: str) -> RemoteFile:
        head = self._client.head_object(Bucket=self.uri.bucket, Key=key)
        return RemoteFile(name, key, head["ContentLength"], head.get("ETag"))

    @retried
    def _get(self, key: str, span: range | None = None) -> bytes:
        return b"".join(self._chunks(key, span))

    @retried
    def _save(self, file: RemoteFile, target: Path, span: range | None) -> None:
        version = {"IfMatch": file.content} if span and file.content else {}
        with target.open("r+b" if span else "wb") as stream:
            stream.seek(span.start if span else 0)
            stream.writelines(self._chunks(file.key, span, **version))

    def _chunks(self, key: str, span: range | None, **options: str) -> Iterator[bytes]:
        options |= {"Range": range_header(span)} if span else {}
        answer = self._client.get_object(Bucket=self.uri.bucket, Key=key, **options)
        length = 0
        for chunk in answer["Body"].iter_chunks(2**20):
            length += len(chunk)
            if span and length > len(span):  # the server has ignored the range
                break
            yield chunk
        if span:
            check_length(length, span)

    def _refusal(self, error: exceptions.ClientError) -> StepError:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"cannot use {self._name}: {error.operation_name} answered {code}"
        if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
            return TransientError(message)
        if code == "NoSuchBucket":
            message = f"bucket {self.uri.bucket} does not exist; check its name"
        elif status in (401, 403):
            message = f"access to {self._name} was refused ({code}); {CREDENTIALS_FIX}"
            if code == "AccessDenied" and (action := _IAM_ACTIONS.get(error.operation_name)):
                message += f". They must allow s3:{action}"
        is_conflict = code == "NoSuchUpload" or status in (409, 412)
        refusal = self.conflict() if is_conflict else _Refused(message)
        refusal.status = status
        return refusal


class S3Transaction(Transaction):
    """A transaction that writes only by multipart uploads, which another transaction can abort.

    It creates a permit object before it looks for other transactions, so of any two at least one
    sees the other. For each file it records the upload's ID, and then checks that its permit still
    exists. To fence it off, another deletes the permit and then aborts the recorded upload. That
    needs no conditional write, which some stores ignore.

    In S3 a deletion wins over an upload that began before it. So the large files of a replacement
    are staged under other keys, and copied within the store after the deletions.
    """

    def __init__(self, storage: S3Storage, name: str, files: Mapping[str, LocalFile]) -> None:
        self._s3, self._name, self._files = storage, name, files
        self._staged: dict[str, str] = {}
        self._sent: dict[str, int] = {}
        self._replacing = False
        self._progress = ProgressLog(sum(file.size for file in files.values()), "bytes")

    def stage(self, replacing: bool) -> None:
        self._replacing = replacing
        self._s3.upload(f"{self._name}/{_PERMIT}", b"{}")
        for number, (name, file) in enumerate(self._files.items()):
            if replacing and file.size > _PART_BYTES:
                self._staged[name] = f"{self._name}/{number}"
                self._s3.put_parts(self._staged[name], file.size, file.read)
                self._report(name)

    def fence_others(self) -> None:
        self._check_permit()
        self._s3.abort_transactions(UPLOAD_PREFIX, but=self._name)

    def begin(self, marker: bytes) -> None:
        self._s3.put_parts(MARKER, len(marker), lambda at, n: marker[at : at + n], self._record)

    commit = begin

    def remove(self, file: RemoteFile) -> None:
        """A deletion cannot be aborted, so it is conditional on the listed ETag."""
        if not self._replacing:
            raise self._s3.conflict()
        self._check_permit()
        with _ignoring(*_UNSUPPORTED):
            with _ignoring(404):
                self._s3.request("delete_object", file.path, IfMatch=f'"{file.etag}"')
            return
        self._s3.delete(file.path)

    def publish(self, name: str) -> str:
        file = self._files[name]
        if name in self._staged:
            with _ignoring(*_UNSUPPORTED, 404):
                return self._s3.copy_parts(name, file.size, self._staged[name], self._record)
        etag = self._s3.put_parts(name, file.size, file.read, self._record)
        self._report(name)
        return etag

    def discard(self) -> None:
        self._s3.abort_transactions(f"{self._name}/")

    def _record(self, name: str, upload_id: str) -> None:
        in_flight = json.dumps({"name": name, "upload_id": upload_id})
        self._s3.upload(f"{self._name}/{_IN_FLIGHT}", in_flight.encode())
        self._check_permit()

    def _check_permit(self) -> None:
        if self._s3.read(f"{self._name}/{_PERMIT}") is None:
            raise self._s3.conflict()

    def _report(self, name: str) -> None:
        self._sent[name] = self._files[name].size
        self._progress.report(sum(self._sent.values()))


@contextmanager
def _ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except _Refused as error:
        if error.status not in statuses:
            raise


def _spans(size: int, part_bytes: int) -> Iterator[range]:
    """Split an object into parts. An empty object has one empty part."""
    step = max(part_bytes, size // _MAX_PARTS + 1)
    return (range(start, min(start + step, size)) for start in range(0, size or 1, step))
