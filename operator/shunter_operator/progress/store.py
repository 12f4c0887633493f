"""Stores progress reports in each job's history ConfigMap and status."""

import asyncio
import logging
import time
from typing import NamedTuple

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.status import TrainJobStatus
from shunter.planning.jobs import owner_reference
from shunter.protocol.history import HISTORY_KEY, history_in, history_name, with_timeline
from shunter.protocol.progress import PendingProgress, Update
from shunter_operator.api_server import API_FAILURES, ApiError, ApiServer
from shunter_operator.kinds import TRAINJOB
from shunter_operator.progress.ca import CONFIG_MAP

log = logging.getLogger(__name__)
_PAUSE_SECONDS, _BYTES_A_SECOND, _CONFLICTS = 5.0, 50_000, 5


class JobId(NamedTuple):
    """A TrainJob's name and UID. A name may be reused, but a UID is not."""

    namespace: str
    name: str
    uid: str


class ProgressWriter:
    """Writes a job's first report at once, and later ones in batches."""

    def __init__(self, api: ApiServer) -> None:
        self._api = api
        self._waiting: dict[JobId, PendingProgress] = {}
        self._writers: dict[JobId, asyncio.Task[None]] = {}
        self._closing = asyncio.Event()

    def add(self, job: JobId, update: Update) -> None:
        if update.trainer_status or update.shunter:
            self._waiting.setdefault(job, PendingProgress()).add(update, time.time())
            if job not in self._writers:
                self._writers[job] = asyncio.create_task(self._keep_writing(job))

    async def close(self, seconds: float) -> None:
        """Writes all pending reports without delay."""
        self._closing.set()
        if self._writers:
            await asyncio.wait(self._writers.values(), timeout=seconds)

    async def _keep_writing(self, job: JobId) -> None:
        try:
            while pending := self._waiting.pop(job, None):
                pause = _PAUSE_SECONDS
                try:
                    pause += await self._write(job, pending) / _BYTES_A_SECOND
                except API_FAILURES as error:
                    log.warning("%s/%s: cannot store its progress: %r", *job[:2], error)
                    if not self._closing.is_set() and not _is_final(error):
                        self._waiting.setdefault(job, PendingProgress()).merge_failed(pending)
                closing = asyncio.create_task(self._closing.wait())
                await asyncio.wait([closing], timeout=pause)
                closing.cancel()
        finally:
            del self._writers[job]

    async def _write(self, job: JobId, pending: PendingProgress) -> int:
        """Writes the reports, retrying conflicts with other writers. Returns the history's size."""
        path, size = TRAINJOB.path(job.namespace, job.name), None
        for attempt in range(_CONFLICTS):
            body = await self._api.find(path)
            if not body or body["metadata"]["uid"] != job.uid:
                break
            status = parse(TrainJobStatus, body.get("status", {}))
            try:
                if size is None:
                    size, is_newest = await self._write_history(job, pending, status)
                if is_newest and (shown := pending.shown_in(status)) != status:
                    await self._api.request(
                        "PUT", f"{path}/status", body | {"status": shown.manifest()}
                    )
                break
            except ApiError as error:
                if error.code != 409 or attempt == _CONFLICTS - 1:
                    raise
        return size or 0

    async def _write_history(
        self, job: JobId, pending: PendingProgress, status: TrainJobStatus
    ) -> tuple[int, bool]:
        name = history_name(job.name)
        path = CONFIG_MAP.path(job.namespace, name)
        try:
            if (stored := await self._api.find(path)) and not _is_a_history(stored, job.name):
                raise InvalidInput(f'ConfigMap "{name}"', "is not Shunter's; rename it or the job")
            history = history_in(stored, job.uid)
            text = pending.added_to(with_timeline(history, status)).model_dump_json()
            # Without the label that we watch, so that no replica keeps it in memory.
            metadata = {"name": name, "ownerReferences": [owner_reference(job.name, job.uid)]}
            body = {"metadata": (stored or {}).get("metadata", {}) | metadata}
            await self._api.save(path, body | {"data": {HISTORY_KEY: text}})
        except (ApiError, InvalidInput) as error:
            if not _is_final(error):
                raise
            # For example a quota. The status can still show the report.
            log.warning("%s/%s: cannot keep its history: %s", *job[:2], error)
            return 0, True
        return len(text), pending.is_newer_than(history)


def _is_a_history(config_map: Manifest, job_name: str) -> bool:
    owners = config_map["metadata"].get("ownerReferences", [])
    return any((owner["kind"], owner["name"]) == ("TrainJob", job_name) for owner in owners)


def _is_final(error: Exception) -> bool:
    refused = isinstance(error, ApiError) and error.code in (400, 403, 413, 422)
    return refused or isinstance(error, InvalidInput)
