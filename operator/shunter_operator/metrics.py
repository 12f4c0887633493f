"""Prometheus metrics about the operator and its TrainJobs."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from shunter.api.base import parse
from shunter.api.errors import InvalidInput
from shunter.api.status import Phase, Reason, TrainerStatus, TrainJobStatus
from shunter.lifecycle.reconcile import is_ours
from shunter_operator.cache import Cache, JobKey
from shunter_operator.kinds import TRAINJOB, WATCHED

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
LEADER = Gauge("shunter_operator_leader", "1 on the replica that does the work", registry=REGISTRY)
QUEUE_DEPTH = Gauge(
    "shunter_operator_queue_depth", "TrainJobs that wait for a worker", registry=REGISTRY
)
BUSY_WORKERS = Gauge(
    "shunter_operator_busy_workers", "TrainJobs that are being reconciled", registry=REGISTRY
)
QUEUE_WAIT = Histogram(
    "shunter_operator_queue_wait_seconds",
    "From a change to the start of its reconcile",
    buckets=_SECONDS,
    registry=REGISTRY,
)
RECONCILE_TIME = Histogram(
    "shunter_operator_reconcile_seconds",
    "One pass over one TrainJob",
    buckets=_SECONDS,
    registry=REGISTRY,
)
_ERRORS = Counter(
    "shunter_operator_reconcile_errors",
    "Passes that failed and will be tried again",
    ["cause"],
    registry=REGISTRY,
)
API_ERRORS, INTERNAL_ERRORS = _ERRORS.labels("api"), _ERRORS.labels("internal")


@contextlib.contextmanager
def leading(cache: Cache) -> Iterator[None]:
    """Exports the leader's metrics. A standby has no cache, so it exports no job's series."""
    REGISTRY.register(jobs := JobMetrics(cache))
    try:
        with LEADER.track_inprogress():
            yield
    finally:
        REGISTRY.unregister(jobs)


_JOB = ["namespace", "trainjob"]
# Long enough for an alert. Finished jobs may pile up for years, and their series must not.
_SHOWN_AFTER_END = timedelta(hours=1)
_PHASES, _REASONS = frozenset(Phase), frozenset(Reason)

Reading = Callable[[TrainJobStatus], float | None]


def _trainer(status: TrainJobStatus) -> TrainerStatus:
    return status.trainer_status or TrainerStatus()


def _reported(name: str) -> Reading:
    """Returns a reader of one trainer metric. Other names that a job reports get no series."""
    return lambda status: float(_trainer(status).metric(name) or "")


def _progress(status: TrainJobStatus) -> float | None:
    percentage = _trainer(status).progress_percentage
    return None if percentage is None else percentage / 100


def _remaining(status: TrainJobStatus) -> float | None:
    return _trainer(status).estimated_remaining_seconds if status.is_training else None


def _last_report(status: TrainJobStatus) -> float | None:
    return datetime.fromisoformat(_trainer(status).last_updated_time or "").timestamp()


_JOB_METRICS: dict[str, tuple[str, Reading]] = {
    "progress_ratio": ("How much of the training is done", _progress),
    "remaining_seconds": ("The trainer's estimate of the time left", _remaining),
    "last_report_timestamp_seconds": ("When the trainer last reported", _last_report),
    "step": ("The last training step", _reported("step")),
    "loss": ("The training loss", _reported("loss")),
    "tokens_per_second": ("The speed of training", _reported("tokens_per_second")),
    "restarts": ("All restarts", lambda status: status.restarts or 0),
    "counted_restarts": (
        "Restarts that count toward the limit",
        lambda status: status.counted_restarts or 0,
    ),
    "checkpoint_step": ("The step of the last checkpoint", lambda status: status.checkpoint),
    "lost_steps": ("Steps that were trained and not kept", lambda status: status.lost_steps),
    "goodput_ratio": ("Time in kept steps over time on devices", lambda status: status.goodput),
}


class JobMetrics(Collector):
    """Collects the TrainJob metrics from the cache, so a deleted job leaves no series behind."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[GaugeMetricFamily]:
        cached = GaugeMetricFamily(
            "shunter_operator_cached_objects", "Objects in the operator's cache", labels=["kind"]
        )
        for kind in WATCHED:
            cached.add_metric([kind.name], len(self._cache.keys(kind)))
        yield cached

        jobs = dict(self._statuses())
        phases = [_phase(status) for status in jobs.values()]
        total = GaugeMetricFamily("shunter_trainjobs", "All stored TrainJobs", labels=["phase"])
        for phase in Phase:
            total.add_metric([phase], phases.count(phase))
        yield total
        yield from _per_job({job: status for job, status in jobs.items() if _is_recent(status)})

    def _statuses(self) -> Iterator[tuple[JobKey, TrainJobStatus]]:
        for target in self._cache.keys(TRAINJOB):
            body = self._cache.train_job(job := JobKey(target.namespace, target.name))
            if body and is_ours(body):
                with contextlib.suppress(InvalidInput):  # one job must not spoil the scrape
                    yield job, parse(TrainJobStatus, body.get("status", {}))


def _per_job(jobs: dict[JobKey, TrainJobStatus]) -> Iterator[GaugeMetricFamily]:
    phases = GaugeMetricFamily(
        "shunter_trainjob_phase", "1, for the present phase", labels=[*_JOB, "phase", "reason"]
    )
    for job, status in jobs.items():
        reason = status.reason if status.reason in _REASONS else ""
        phases.add_metric([*job, _phase(status), reason or ""], 1)
    yield phases
    for name, (meaning, read) in _JOB_METRICS.items():
        family = GaugeMetricFamily(f"shunter_trainjob_{name}", meaning, labels=_JOB)
        for job, status in jobs.items():
            with contextlib.suppress(ValueError):  # not reported, or not a number
                if (value := read(status)) is not None:
                    family.add_metric(job, value)
        yield family


def _phase(status: TrainJobStatus) -> str:
    """Returns the phase. A job that Kubeflow Trainer ran has only a condition."""
    phase = status.ending.type if status.ending else status.phase
    return phase if phase and phase in _PHASES else Phase.PENDING


def _is_recent(status: TrainJobStatus) -> bool:
    if not status.ending:
        return True
    end = datetime.fromisoformat(status.ending.last_transition_time)
    return datetime.now(UTC) - end < _SHOWN_AFTER_END
