"""One pass over one TrainJob: observe, decide, write the status, act."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from shunter.api.base import Manifest
from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.lifecycle.actions import Action, Apply, Create, Decision, Delete, PatchClaim, changed
from shunter.lifecycle.events import announcements, public_message
from shunter.lifecycle.observed import Observed, Refusal
from shunter.lifecycle.reconcile import is_ours, reconcile
from shunter.planning.snapshot import snapshot_name
from shunter_operator.api_server import ApiError, ApiServer
from shunter_operator.cache import Cache, JobKey, Uri
from shunter_operator.kinds import BY_NAME, CLAIM, SNAPSHOT, TRAINJOB
from shunter_operator.logs import about
from shunter_operator.observer import Observer
from shunter_operator.progress.endpoint import Endpoint
from shunter_operator.warning_events import WarningEvents
from shunter_operator.watches import Watches
from shunter_operator.writer import NameTaken, Writer

log = logging.getLogger(__name__)
_POLL_SECONDS, _CLAIM_POLL_SECONDS = 5.0, 2.0
_AWAITING_DELETION = (Reason.WAITING_FOR_NAME, Reason.WAITING_FOR_POD, Reason.RESTARTING)


@dataclass
class Setbacks:
    """What the API server said to earlier passes. After a restart it simply says so again."""

    uid: str
    refusal: Refusal | None = None
    strangers: set[Uri] = field(default_factory=set)
    next_poll: float | None = None


class Reconciler:
    def __init__(
        self,
        api: ApiServer,
        cache: Cache,
        watches: Watches,
        events: WarningEvents,
        endpoint: Endpoint | None,
    ) -> None:
        self._cache, self._watches = cache, watches
        self._observer = Observer(api, cache, events)
        self._writer = Writer(api, cache, endpoint)
        self._setbacks: dict[JobKey, Setbacks] = {}

    async def __call__(self, key: JobKey) -> float | None:
        self._observer.forget_reads(key)
        body = self._cache.train_job(key)
        if not body or not is_ours(body):
            self._setbacks.pop(key, None)
            return None
        uid, setbacks = body["metadata"]["uid"], self._setbacks.get(key)
        if not setbacks or setbacks.uid != uid:
            setbacks = self._setbacks[key] = Setbacks(uid)

        before, decision = await self._decide(key, body, setbacks)
        if decision.status != before and not await self._record(key, body, before, decision.status):
            return _POLL_SECONDS
        delays = [await self._act(key, body, decision.actions, setbacks)]
        if decision.wake_at:
            delays.append((decision.wake_at - datetime.now(UTC)).total_seconds())
        if _awaits_deletion(decision):
            setbacks.next_poll = setbacks.next_poll or time.monotonic() + _POLL_SECONDS
            delays.append(setbacks.next_poll - time.monotonic())
        elif decision.status.reason == Reason.WAITING_FOR_CLAIM:  # it may not be ours to watch
            delays.append(_CLAIM_POLL_SECONDS)
        if decision.status.ending:
            self._observer.forget_reads(key)
            if not setbacks.refusal:
                del self._setbacks[key]
        return min((delay for delay in delays if delay is not None), default=None)

    async def _decide(
        self, key: JobKey, body: Manifest, setbacks: Setbacks
    ) -> tuple[TrainJobStatus, Decision]:
        if setbacks.next_poll and setbacks.next_poll <= time.monotonic():
            await self._watches.list_children(key)
            for address in setbacks.strangers:
                await self._observer.refresh(address)
            setbacks.next_poll = None
        observe = partial(self._observer.observe, key, body, setbacks.strangers, setbacks.refusal)
        observed, runtime = await observe(), None
        status = observed.status
        if not status.ending and any(job.failure for job in observed.jobs.values()):
            await self._watches.list_children(key)  # the failed pod's own event may be yet to come
            observed = await observe()
        if not status.ending and not observed.snapshot and status.jobs_status:
            # One that Kubeflow made lacks the label that we watch.
            await self._observer.refresh(Uri(SNAPSHOT, key.namespace, snapshot_name(key.name)))
            observed = await observe()
        fresh: set[str] = set()
        if not status.ending and not observed.snapshot:
            runtime = await self._observer.live_runtime(key, body, fresh)
        while True:
            decision = await self._reconcile(key, body, runtime, observed)
            if status.ending or not await self._observer.refresh_unwatched(key, fresh):
                return status, decision

    async def _reconcile(
        self, key: JobKey, body: Manifest, runtime: Manifest | None, observed: Observed
    ) -> Decision:
        status = observed.status
        try:
            return reconcile(body, runtime, observed, datetime.now(UTC))
        except Exception as error:
            message = f"the operator failed on this job ({type(error).__name__}); see its log"
            stuck = changed(status, reason=Reason.OPERATOR_ERROR.value, message=message)
            if stuck != status and not status.ending:
                await self._record(key, body, status, stuck)
            raise

    async def _record(
        self, key: JobKey, body: Manifest, before: TrainJobStatus, status: TrainJobStatus
    ) -> bool:
        try:
            await self._writer.write_status(body, status)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            await self._observer.refresh(Uri(TRAINJOB, *key))  # which wakes the job again
            return False
        if (status.phase, status.reason) != (before.phase, before.reason):
            fields = about(key, phase=status.phase, reason=status.reason)
            message = public_message(status.reason, status.message)
            log.info("%s/%s: %s: %s", *key, status.phase, message, extra=fields)
        for news in announcements(before, status):
            await self._writer.announce(body, news)
        return True

    async def _act(
        self, key: JobKey, body: Manifest, actions: Sequence[Action], setbacks: Setbacks
    ) -> float | None:
        """Returns in how many seconds to decide again, if need be."""
        refusal, delay = None, None
        if setback := await self._writer.carry_out(body, actions):
            action, error = setback
            if isinstance(action, Create | Apply) and error.code not in (409, 429):
                refusal, delay = _refusal(action.manifest, error), _POLL_SECONDS
            elif isinstance(action, PatchClaim) and error.code not in (404, 409, 429):
                message = f'cannot make PVC "{action.name}" outlive the job: {error}'
                refusal = Refusal(message=message, permanent=False, leaves_claim_owned=True)
                delay = _POLL_SECONDS
                if not setbacks.refusal:  # an ended job's status no longer changes
                    log.warning("%s/%s: %s", *key, message, extra=about(key))
            elif error.code in (404, 409):
                await self._catch_up(key, action, setbacks)
                delay = 1.0
            else:
                raise error
        is_news = (refusal is None) != (setbacks.refusal is None)
        setbacks.refusal = refusal
        return 0.0 if is_news else delay

    async def _catch_up(self, key: JobKey, action: Action, setbacks: Setbacks) -> None:
        """The object is not as the cache had it."""
        if isinstance(action, Create):
            kind, name = action.manifest["kind"], action.manifest["metadata"]["name"]
            setbacks.strangers.add(address := Uri(BY_NAME[kind], key.namespace, name))
            await self._observer.refresh(address)
        elif isinstance(action, PatchClaim):  # it may have another job's label
            await self._observer.refresh(Uri(CLAIM, key.namespace, action.name))
        else:
            await self._watches.list_children(key)


def _awaits_deletion(decision: Decision) -> bool:
    """A watch can lose a deletion, so a job that waits for one also asks."""
    status = decision.status
    is_stopping = status.phase == Phase.SUSPENDED and any(
        s.active for s in status.jobs_status or []
    )
    is_deleting = any(isinstance(action, Delete) for action in decision.actions)
    return status.reason in _AWAITING_DELETION or is_stopping or is_deleting


def _refusal(manifest: Manifest, error: ApiError) -> Refusal:
    if isinstance(error, NameTaken):
        return Refusal(message=str(error), permanent=False, reason=Reason.WAITING_FOR_NAME)
    message = f'cannot create {manifest["kind"]} "{manifest["metadata"]["name"]}": {error}'
    # A quota, a policy or a webhook's outage may pass. A manifest that is not valid stays so.
    invalid = error.code in (400, 413, 422) and "denied" not in str(error)
    return Refusal(message=message, permanent=invalid)
