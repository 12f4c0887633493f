"""What exists now, cut down to what the rules read. The operator caches these, not bodies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from shunter.api.model import Manifest
from shunter.api.recovery import Report
from shunter.api.status import Reason, TrainJobStatus
from shunter.planning.initializer_claim import RETAINED_LABEL

T = TypeVar("T", covariant=True)


class ByName(Protocol[T]):
    """A whole namespace's objects. They cannot be walked, so no rule is quadratic."""

    def get(self, key: str, /) -> T | None: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class Child:
    name: str
    uid: str = ""
    owner_uid: str = ""
    owner_kind: str = ""
    terminating: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class JobFailure:
    reason: str
    message: str
    time: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class JobState(Child):
    step: str
    attempt: int = 0
    size: int | None = None
    """How many pods it runs at once."""
    has_retries: bool = False
    suspended: bool = False
    active: bool = False
    ready: bool = False
    complete: bool = False
    failure: JobFailure | None = None

    @property
    def finished(self) -> bool:
        return self.complete or self.failure is not None

    def is_running_for(self, owner_uid: str) -> bool:
        is_idle = self.finished or self.suspended or self.terminating
        return self.owner_uid == owner_uid and not is_idle


@dataclass(frozen=True, kw_only=True, slots=True)
class Exit:
    """How a container ended, when that was not well."""

    container: str
    code: int
    reason: str = ""
    message: str = ""
    time: str = ""
    restarted: bool = False
    """Whether the container has been started again, so that its log is the previous one."""

    @property
    def is_out_of_memory(self) -> bool:
        return self.reason == "OOMKilled"


@dataclass(frozen=True, kw_only=True, slots=True)
class Lingering:
    """A pod's main container has ended for good, and another container has not."""

    code: int
    since: str
    other: str
    shares_files: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class PodState(Child):
    job: str
    step: str
    job_index: int = 0
    index: int = 0
    phase: str = "Pending"
    reason: str = ""
    """Why it waits, or why the kubelet ended it."""
    message: str = ""
    exit: Exit | None = None
    log: str = ""
    """The end of its log. Read only for the pods that `diagnosis.pods_to_read` names."""
    report: Report | None = None
    attempt: int = 0
    trainjob_uid: str = ""
    disruption: str = ""
    """Why the cluster evicted or preempted it."""
    lost_since: str = ""
    """When its node was marked as not answering."""
    grace_ends: str = ""
    forgotten: bool = False
    """Deleted by force. Only a finalizer keeps its record."""
    lingering: Lingering | None = None
    stopped: bool = False
    """By the operator, because its main container had ended."""
    has_secrets: bool = False
    """Whether its log may hold values that the operator cannot know, and so cannot hide."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed") or self.forgotten


@dataclass(frozen=True, kw_only=True, slots=True)
class ClaimState(Child):
    bound: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    spec: Manifest = field(default_factory=dict)
    version: str = ""
    other_owners: Sequence[Manifest] = ()
    records: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The length and checksum of each annotation that describes a job whose work it holds."""

    def belongs_to(self, uid: str) -> bool:
        return uid in (self.owner_uid, self.labels.get(RETAINED_LABEL))


@dataclass(frozen=True, kw_only=True, slots=True)
class SnapshotState(Child):
    runtime: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Refusal:
    """The API server's answer to the last attempt to create something."""

    message: str
    permanent: bool
    reason: Reason = Reason.CREATION_REFUSED
    leaves_claim_owned: bool = False


@dataclass(frozen=True, kw_only=True)
class Observed:
    status: TrainJobStatus
    jobs: Mapping[str, JobState] = field(default_factory=dict)
    pods: Sequence[PodState] = ()
    claims: ByName[ClaimState] = field(default_factory=dict)
    services: ByName[Child] = field(default_factory=dict)
    own_claims: Sequence[Child] = ()
    own_services: Sequence[Child] = ()
    snapshot: SnapshotState | None = None
    warnings: ByName[str] = field(default_factory=dict)
    """The newest Warning event of each object, by UID."""
    refusal: Refusal | None = None
    storage_classes: Sequence[Manifest] = ()
    is_local: bool = False
