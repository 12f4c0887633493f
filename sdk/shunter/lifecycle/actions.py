"""What `decide` returns. The status is written first, and the actions follow only if it was."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from shunter.api.base import Manifest
from shunter.api.status import Condition, Phase, Reason, TrainJobStatus, timestamp

_TIERS = {"PersistentVolumeClaim": "groundwork", "Service": "groundwork", "Job": "steps"}
_WAVE = 4  # small, because a quota may refuse them all, again and again


@dataclass(frozen=True)
class Create:
    manifest: Manifest


@dataclass(frozen=True)
class Apply:
    """Create something that is not watched, or update it if it is this job's."""

    manifest: Manifest


@dataclass(frozen=True)
class Delete:
    kind: str
    name: str
    uid: str


@dataclass(frozen=True)
class SuspendJob:
    name: str
    uid: str


@dataclass(frozen=True)
class SetProcessCount:
    """Rewrite `trainer.numProcPerNode` as a number, or remove it."""

    count: int | None


@dataclass(frozen=True)
class PatchClaim:
    """Change who owns a PVC."""

    name: str
    metadata: Manifest


@dataclass(frozen=True)
class StopPod:
    """End a pod's containers, and keep the pod for its logs."""

    name: str
    uid: str


Action = Create | Apply | Delete | SuspendJob | StopPod | PatchClaim | SetProcessCount


@dataclass(frozen=True)
class Decision:
    status: TrainJobStatus
    actions: Sequence[Action] = ()
    wake_at: datetime | None = None
    """When to decide again, even if nothing changes."""


def waves(actions: Sequence[Action]) -> Iterator[list[Action]]:
    """In order. Claims and the Service need not wait for each other, and nor need Jobs."""
    for tier, group in groupby(actions, _tier):
        size, alike = _WAVE if tier else 1, list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _tier(action: Action) -> str | None:
    return _TIERS.get(action.manifest["kind"]) if isinstance(action, Create) else None


class Note(NamedTuple):
    """What is happening, for programs and for people."""

    reason: Reason
    message: str


def changed(status: TrainJobStatus, **fields: Any) -> TrainJobStatus:
    return status.model_copy(update=fields)


def noted(status: TrainJobStatus, phase: Phase, note: Note) -> TrainJobStatus:
    return changed(status, phase=phase.value, reason=note.reason.value, message=note.message)


def with_condition(
    status: TrainJobStatus, phase: Phase, note: Note, now: datetime
) -> TrainJobStatus:
    """There is one condition or none: Kubeflow's SDK reports Running only while there is none."""
    condition = status.condition(phase) or Condition(
        type=phase.value,
        status="True",
        reason=note.reason.value,
        message=note.message,
        last_transition_time=timestamp(now),
    )
    return changed(noted(status, phase, note), conditions=[condition])
