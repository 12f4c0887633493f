"""What the client and the command line need from a place that runs TrainJobs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from shunter.api.base import Manifest, parse
from shunter.api.errors import BackendError as BackendError
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.runtime import Runtime
from shunter.api.status import ClaimChoice, Phase, TrainJobStatus
from shunter.api.trainjob import RuntimeRef, TrainJob
from shunter.lifecycle.observed import ClaimState, PodState
from shunter.planning.plan import Step
from shunter.protocol.cache import Holding
from shunter.protocol.history import History


class Refused(InvalidInput, RuntimeError):
    """A name that is taken or unknown. Kubeflow's SDK raises RuntimeError for those."""


class NotFound(Refused):
    pass


class NameTaken(Refused):
    pass


@dataclass(frozen=True)
class Output:
    """The directory that a local run copies its results to."""

    directory: Path
    replaces: str | None = None
    """The UID of the job whose results may give way there."""


@dataclass(frozen=True)
class Submission:
    job: TrainJob
    runtimes: Sequence[Runtime] = ()
    """From the job's files. They come before any runtime that the backend has."""
    secrets: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By name. They live as long as the job."""
    folder: Path = field(default_factory=Path.cwd)
    output: Output | None = None


@dataclass(frozen=True)
class StoredJob:
    """As stored, valid or not, so that one bad job does not break a listing."""

    body: Manifest
    is_whole: bool = True
    """False for a deleted job of which only the name and the runtime were kept."""

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def is_deleted(self) -> bool:
        return bool(self.body.get("status", {}).get("phase") == Phase.DELETED)

    @property
    def reference(self) -> str:
        """What commands call it. A deleted job may share its name with others."""
        return f"{self.name}@{self.uid[:8]}" if self.is_deleted else self.name

    @property
    def is_over(self) -> bool:
        return self.is_deleted or bool(self.status.ending)

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def runtime_ref(self) -> RuntimeRef:
        return parse(RuntimeRef, self.body["spec"]["runtimeRef"])

    @property
    def status(self) -> TrainJobStatus:
        return parse(TrainJobStatus, self.body.get("status", {}))

    @property
    def phase(self) -> str:
        status = self.status
        return status.ending.type if status.ending else status.phase or Phase.PENDING


@dataclass(frozen=True)
class Pod:
    state: PodState
    resources: Manifest

    @property
    def label(self) -> str:
        """Kubeflow's name for it: `dataset-initializer`, `node-0`."""
        state = self.state
        if state.job_index:
            return f"{state.step}-{state.job_index}-{state.index}"
        return f"{state.step}-{state.index}" if state.index or state.step == "node" else state.step


class RuntimeSource(Protocol):
    def runtimes(self) -> list[Runtime]: ...

    def runtime(self, name: str, kind: str | None = None) -> Runtime | None: ...


class Backend(RuntimeSource, Protocol):
    @property
    def place(self) -> str:
        """For messages: `on this machine`."""

    def check(self, submission: Submission) -> TrainJob:
        """The job as it would be stored in place of the one of its name. Raises if refused."""

    def submit(self, submission: Submission) -> None: ...

    def job(self, name: str) -> StoredJob: ...

    def jobs(self) -> list[StoredJob]: ...

    def deleted_jobs(self) -> list[StoredJob]:
        """Those whose PVC, with their results or checkpoints, has outlived them. Oldest first."""

    def runtime_of(self, job: StoredJob) -> Runtime | None:
        """As it was when the job started."""

    def pods(self, job: StoredJob) -> list[Pod]:
        """Oldest first."""

    def logs(self, job: StoredJob, pod: Pod, *, follow: bool) -> Iterator[str]: ...

    def events(self, job: StoredJob) -> list[Manifest]:
        """In the shape of core/v1 Events."""

    def history(self, job: StoredJob) -> History:
        """Its curves, marks and spans. Those of the steps are there even if it never reported."""

    def set_suspended(self, name: str, suspended: bool) -> None: ...

    def set_nodes(self, name: str, nodes: int) -> None:
        """Of a suspended job."""

    def lend_checkpoints(self, job: StoredJob, claim: ClaimChoice) -> dict[str, str]:
        """The annotations with which a new job goes on from this one's checkpoints."""

    def successor(self, job: StoredJob, body: Manifest) -> Submission:
        """`body`, with whatever else `job` was submitted with."""

    def annotate(self, job: StoredJob, annotations: Mapping[str, str]) -> None: ...

    def claim_of(self, job: StoredJob) -> ClaimState | None:
        """Its PVC as that is now, if it exists."""

    def delete(self, job: StoredJob, *, keep: bool) -> bool:
        """Deletes the job, and its PVC unless `keep`. Returns whether `deleted_jobs` lists it."""

    def remove_kept(self, job: StoredJob) -> None:
        """Removes what a deleted job left. Raises if other jobs' work would go too."""

    def results(self, job: StoredJob) -> str | None:
        """Where the job writes its results, if it has a volume."""

    def run_again(self, job: StoredJob, step: Step) -> Iterator[str]:
        """One pod of a finished job, on its volume. Yields its log, and raises if it fails."""

    def holdings(self, claim: str | None, remove: Sequence[str] = ()) -> list[Holding]:
        """The cache's entries and the jobs' folders; or those of `remove` that are now gone."""


def as_deleted(body: Manifest, status: TrainJobStatus, *, is_whole: bool = True) -> StoredJob:
    message = "the job was deleted, and its results or checkpoints were kept"
    kept = status.model_dump(include={"claim", "jobs_status", "finished_jobs", "checkpoint"})
    deleted = TrainJobStatus(**kept, phase=Phase.DELETED.value, message=message)
    return StoredJob(body | {"status": deleted.manifest()}, is_whole)


def in_use(job: StoredJob, claim: str, others: Collection[str]) -> Refused:
    problem = f'PVC "{claim}" holds the work of {", ".join(sorted(others))} too'
    return Refused(job.reference, f"{problem}; delete that first")


def runtime_for(submission: Submission, backend: RuntimeSource) -> Runtime:
    wanted = submission.job.spec.runtime_ref
    given = [runtime for runtime in submission.runtimes if runtime.name == wanted.name]
    if runtime := next((runtime for runtime in given if runtime.kind == wanted.kind), None):
        return runtime
    if not given and (runtime := backend.runtime(wanted.name, wanted.kind)):
        return runtime
    known = [*submission.runtimes, *backend.runtimes()]
    if other := next((runtime for runtime in known if runtime.name == wanted.name), None):
        raise NotFound("spec.runtimeRef.kind", f'"{wanted.name}" is a {other.kind}; set that kind')
    raise unknown_runtime("spec.runtimeRef.name", wanted.name, known)


def unknown_runtime(field: str, name: str, known: Sequence[Runtime]) -> NotFound:
    fix = suggestion(name, [r.name for r in known]) if known else "install Shunter's runtimes"
    return NotFound(field, f'there is no runtime "{name}"; {fix}')


def name_taken(name: str, place: str) -> Refused:
    fix = "rename this one, or delete that one (shunter run --replace does so)"
    return NameTaken("metadata.name", f'a job "{name}" exists {place}; {fix}')


def no_such_job(name: str, place: str) -> NotFound:
    return NotFound("", f'there is no job "{name}" {place}; `shunter list` shows those there are')
