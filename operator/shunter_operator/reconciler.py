"""One pass over one TrainJob: observe, decide, write the status, act."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from shunter.api.base import Manifest
from shunter.api.status import Reason, TrainJobStatus
from shunter.lifecycle.actions import Action, Create, Decision, PatchPvc, refusal_of
from shunter.lifecycle.observed import Refusal
from shunter.lifecycle.reconcile import is_ours, reconcile
from shunter.lifecycle.status import public_message, status_events, with_operator_error
from shunter.planning.snapshot import snapshot_name
from shunter_operator.api_server import ApiError
from shunter_operator.cache import Cache, JobKey, ObjectKey
from shunter_operator.kinds import BY_NAME, PVC, SNAPSHOT, TRAINJOB
from shunter_operator.logs import about
from shunter_operator.observer import Observer
from shunter_operator.watches import Watches
from shunter_operator.writer import NameTaken, Writer

log = logging.getLogger(__name__)
_POLL_SECONDS, _PVC_POLL_SECONDS = 5.0, 2.0


@dataclass
class RetryState:
    """What a job's earlier passes learned from API errors. A restart rebuilds it by retrying."""

    uid: str
    refusal: Refusal | None = None
    conflicts: set[ObjectKey] = field(default_factory=set)
    next_poll: float | None = None


class Reconciler:
    """Reconciles one TrainJob per call, and returns the seconds until the next call is due."""

    def __init__(self, cache: Cache, watches: Watches, observer: Observer, writer: Writer) -> None:
        self._cache, self._watches = cache, watches
        self._observer, self._writer = observer, writer
        self._retries: dict[JobKey, RetryState] = {}

    async def __call__(self, key: JobKey) -> float | None:
        self._observer.forget_reads(key)
        body = self._cache.train_job(key)
        if not body or not is_ours(body):
            self._retries.pop(key, None)
            return None
        uid, retry = body["metadata"]["uid"], self._retries.get(key)
        if not retry or retry.uid != uid:
            retry = self._retries[key] = RetryState(uid)

        before, decision = await self._decide(key, body, retry)
        if decision.status != before:
            if not await self._record(key, body, before, decision.status):
                return _POLL_SECONDS
        elif any(isinstance(action, Create) for action in decision.actions):
            # No status write has shown that the cached TrainJob is current. It may be deleted.
            await self._observer.refresh(ObjectKey(TRAINJOB, *key))
            if self._cache.train_job(key) != body:
                return _POLL_SECONDS
        delays = [await self._act(key, body, decision.actions, retry)]
        if decision.wake_at:
            delays.append((decision.wake_at - datetime.now(UTC)).total_seconds())
        if decision.awaits_deletion:
            retry.next_poll = retry.next_poll or time.monotonic() + _POLL_SECONDS
            delays.append(retry.next_poll - time.monotonic())
        elif decision.awaits_pvc:
            delays.append(_PVC_POLL_SECONDS)
        if decision.status.ending:
            self._observer.forget_reads(key)
            if not retry.refusal:
                del self._retries[key]
        return min((delay for delay in delays if delay is not None), default=None)

    async def _decide(
        self, key: JobKey, body: Manifest, retry: RetryState
    ) -> tuple[TrainJobStatus, Decision]:
        if retry.next_poll and retry.next_poll <= time.monotonic():
            await self._watches.list_children(key)
            for target in retry.conflicts:
                await self._observer.refresh(target)
            retry.next_poll = None
        observe = partial(self._observer.observe, key, body, retry.conflicts, retry.refusal)
        observed, runtime = await observe(), None
        status = observed.status
        if observed.needs_fresh_pods:
            await self._watches.list_children(key)
            observed = await observe()
        if observed.needs_runtime and status.jobs_status:
            # A snapshot that Kubeflow Trainer made lacks the label that we watch.
            snapshot = ObjectKey(SNAPSHOT, key.namespace, snapshot_name(key.name))
            await self._observer.refresh(snapshot)
            observed = await observe()
        fresh: set[str] = set()
        if observed.needs_runtime:
            runtime = await self._observer.live_runtime(key, body, fresh)
        while True:
            try:
                decision = reconcile(body, runtime, observed, datetime.now(UTC))
            except Exception as error:
                if (stuck := with_operator_error(status, error)) != status:
                    await self._record(key, body, status, stuck)
                raise
            if status.ending or not await self._observer.refresh_unwatched(key, fresh):
                return status, decision

    async def _record(
        self, key: JobKey, body: Manifest, before: TrainJobStatus, status: TrainJobStatus
    ) -> bool:
        """Writes the status and posts its events. Returns False if the cached job was stale."""
        try:
            await self._writer.write_status(body, before, status)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            await self._observer.refresh(ObjectKey(TRAINJOB, *key))  # which wakes the job again
            return False
        if (status.phase, status.reason) != (before.phase, before.reason):
            fields = about(key, phase=status.phase, reason=status.reason)
            message = public_message(status.reason, status.message)
            log.info("%s/%s: %s: %s", *key, status.phase, message, extra=fields)
        for event in status_events(before, status):
            await self._writer.post_event(body, event)
        return True

    async def _act(
        self, key: JobKey, body: Manifest, actions: Sequence[Action], retry: RetryState
    ) -> float | None:
        """Carries out the actions, and returns the seconds until the next pass, if any."""
        refusal, delay = None, None
        if failed := await self._writer.carry_out(body, actions):
            action, error = failed
            if isinstance(error, NameTaken):
                refusal = Refusal(message=str(error), reason=Reason.WAITING_FOR_NAME)
            if refusal := refusal or refusal_of(action, error.code, str(error)):
                delay = _POLL_SECONDS
                # An ended job's status no longer changes, so only the log can say this.
                if refusal.leaves_pvc_owned and not retry.refusal:
                    log.warning("%s/%s: %s", *key, refusal.message, extra=about(key))
            elif error.code in (404, 409):
                await self._catch_up(key, action, retry)
                delay = 1.0
            else:
                raise error
        has_changed = (refusal is None) != (retry.refusal is None)
        retry.refusal = refusal
        return 0.0 if has_changed else delay

    async def _catch_up(self, key: JobKey, action: Action, retry: RetryState) -> None:
        """Refreshes the cache after an action found an object missing or changed."""
        if isinstance(action, Create):
            kind, name = action.manifest["kind"], action.manifest["metadata"]["name"]
            retry.conflicts.add(target := ObjectKey(BY_NAME[kind], key.namespace, name))
            await self._observer.refresh(target)
        elif isinstance(action, PatchPvc):  # it may have another job's label
            await self._observer.refresh(ObjectKey(PVC, key.namespace, action.name))
        else:
            await self._watches.list_children(key)
