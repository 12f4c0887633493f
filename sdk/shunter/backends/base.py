"""The `Backend` interface, through which the client, the CLI and the UI reach TrainJobs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.names import OUTPUT_PATH, Role
from shunter.api.runtime import Runtime
from shunter.api.status import Phase, TrainJobStatus
from shunter.api.trainjob import RuntimeRef, TrainJob
from shunter.backends.results import Output
from shunter.backends.volume import Volume
from shunter.lifecycle.observed import PodState
from shunter.planning.plan import Plan, Step, helper_plan, plan
from shunter.protocol.cache import StoredEntry
from shunter.protocol.history import History
from shunter.training import catalogue
from shunter.training.topology import Topology


class Refused(InvalidInput, RuntimeError):
    """A request that the backend refuses. It is a RuntimeError too, as in Kubeflow's SDK."""


class NotFound(Refused):
    """A job, runtime, pod or PVC does not exist."""


class NameTaken(Refused):
    """A job of that name exists already."""


@dataclass(frozen=True)
class Submission:
    """A TrainJob to submit, and everything that is submitted with it."""

    job: TrainJob
    runtimes: Sequence[Runtime] = ()
    """Runtimes from the job's files. They take precedence over the backend's."""
    secrets: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Secrets by name. They are deleted with the job."""
    directory: Path = field(default_factory=Path.cwd)
    output: Output | None = None


@dataclass(frozen=True)
class StoredJob:
    """A TrainJob as stored. It is not validated, so that one bad job cannot break a listing."""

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
        """The name to use in commands: NAME@UID for a deleted job, whose name is not unique."""
        return f"{self.name}@{self.uid[:8]}" if self.is_deleted else self.name

    @property
    def is_over(self) -> bool:
        return self.is_deleted or bool(self.status.ending)

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def annotations(self) -> Mapping[str, str]:
        return dict(self.body["metadata"].get("annotations", {}))

    @property
    def created(self) -> str:
        return str(self.body["metadata"]["creationTimestamp"])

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

    def with_annotations(self, changes: Mapping[str, str | None]) -> "StoredJob":
        """Return a copy with these annotations changed. None removes one."""
        merged = {k: v for k, v in {**self.annotations, **changes}.items() if v is not None}
        return StoredJob(self.body | {"metadata": self.body["metadata"] | {"annotations": merged}})

    def has_trained(self, planned: Plan | None) -> bool:
        """True if the trainer step succeeded, even if a later step failed."""
        trainer = planned.step(Role.TRAINER) if planned else None
        name = trainer.name if trainer else Role.TRAINER.container
        steps = self.status.jobs_status or []
        return self.phase == Phase.COMPLETE or any(s.name == name and s.succeeded for s in steps)


@dataclass(frozen=True)
class Pod:
    """A pod of a job, or the processes that stand in for one."""

    state: PodState
    resources: Manifest

    @property
    def label(self) -> str:
        """The pod's name in Kubeflow's SDK, such as `dataset-initializer` or `node-0`."""
        state = self.state
        if state.job_index:
            return f"{state.step}-{state.job_index}-{state.index}"
        return f"{state.step}-{state.index}" if state.index or state.step == "node" else state.step


class RuntimeSource:
    """Looks up runtimes: those that ship with the package, unless a subclass has its own."""

    def runtimes(self) -> Sequence[Runtime]:
        return list(filter(None, map(catalogue.shipped_runtime, catalogue.shipped_names())))

    def runtime(self, name: str, kind: str | None = None) -> Runtime | None:
        return None if kind == "TrainingRuntime" else catalogue.shipped_runtime(name)

    def runtime_for(self, submission: Submission) -> Runtime:
        wanted = submission.job.spec.runtime_ref
        given = [runtime for runtime in submission.runtimes if runtime.name == wanted.name]
        if runtime := next((runtime for runtime in given if runtime.kind == wanted.kind), None):
            return runtime
        if not given and (runtime := self.runtime(wanted.name, wanted.kind)):
            return runtime
        known = [*submission.runtimes, *self.runtimes()]
        if other := next((runtime for runtime in known if runtime.name == wanted.name), None):
            problem = f'"{wanted.name}" is a {other.kind}; set that kind'
            raise NotFound("spec.runtimeRef.kind", problem)
        raise unknown_runtime("spec.runtimeRef.name", wanted.name, known)


class Backend(RuntimeSource, ABC):
    """Stores and runs TrainJobs. The defaults suit a remote backend that has its own controller."""

    name: ClassVar[str]
    """The backend's key in `BACKENDS`."""
    place: str
    """Where its jobs run, for messages: `on this machine`."""
    namespace: str | None = None
    shares_files = False
    """True if jobs see this machine's files, so that `--output` and relative file URIs work."""
    keeps_pod_logs = False
    """True if `pods` and `logs` still cover earlier attempts."""
    stops_on_detach = False
    """True if `detach` stops the job. Otherwise the job outlives `shunter run`."""
    can_reopen = False
    """True if `reopen` works. Otherwise a failed job is resumed as a new job."""

    @abstractmethod
    def check(self, submission: Submission) -> TrainJob:
        """Validate a job that is to replace one of its name. Return it as it would be stored."""

    @abstractmethod
    def submit(self, submission: Submission) -> None:
        """Create the job. Raise NameTaken if one of its name exists."""

    @abstractmethod
    def get(self, name: str) -> StoredJob:
        """Return the job, or raise NotFound."""

    @abstractmethod
    def list(self) -> Sequence[StoredJob]: ...

    @abstractmethod
    def deleted_jobs(self) -> Sequence[StoredJob]:
        """Return the deleted jobs whose volumes were kept, oldest first."""

    @abstractmethod
    def patch(self, job: StoredJob, change: Manifest) -> None:
        """Merge `change` into the job. Refuse if another job has taken its name."""

    @abstractmethod
    def delete(self, job: StoredJob, *, keep: bool) -> bool:
        """Delete the job by UID, and its PVC unless `keep`. True if `deleted_jobs` lists it."""

    @abstractmethod
    def remove_kept(self, job: StoredJob) -> None:
        """Remove a deleted job's volume. Refuse if it holds another job's work too."""

    @abstractmethod
    def runtime_of(self, job: StoredJob) -> Runtime | None:
        """Return the job's runtime as it was when the job started."""

    @abstractmethod
    def pods(self, job: StoredJob) -> Sequence[Pod]:
        """Return the job's pods, oldest first."""

    @abstractmethod
    def logs(self, job: StoredJob, pod: Pod, *, follow: bool) -> Iterator[str]: ...

    @abstractmethod
    def events(self, job: StoredJob) -> Sequence[Manifest]:
        """Return the job's events, in the shape of core/v1 Events."""

    @abstractmethod
    def history(self, job: StoredJob) -> History:
        """Return the job's metrics and timeline."""

    @abstractmethod
    def volume(self, job: StoredJob) -> Volume | None:
        """Return the volume that the job's status names, if any. This makes no request."""

    @abstractmethod
    def run_step(self, job: StoredJob, step: Step) -> Iterator[str]:
        """Run one pod of a step on a finished job's volume. Yield its log; raise if it fails."""

    @abstractmethod
    def cache_entries(self, pvc: str | None, remove: Sequence[str] = ()) -> Sequence[StoredEntry]:
        """List cache entries and job directories. With `remove`, return those that it removed."""

    def successor(self, job: StoredJob, body: Manifest) -> Submission:
        """Return a submission of `body`, with any runtime and secrets that came with `job`."""
        return Submission(parse(TrainJob, body))

    def reopen(self, job: StoredJob) -> None:
        """Run a failed job again under its own name, with its restart count reset."""
        raise NotImplementedError

    def output_of(self, job: StoredJob) -> Output | None:
        """Return the `--output` that the job was given."""
        return None

    def set_output(self, job: StoredJob, output: Output) -> None:
        """Change the job's `--output`. It needs `shares_files`."""
        raise NotImplementedError

    def has_controller(self, job: StoredJob) -> bool:
        """True if a running operator or runner looks after the job."""
        return True

    def detach(self, job: StoredJob) -> None:
        """Handle the exit of the command that followed the job. See `stops_on_detach`."""
        return

    def has_accelerators(self, topology: Topology) -> bool:
        """True if a job with this topology trains on accelerators here."""
        return topology.accelerated

    def find(self, name: str) -> StoredJob:
        """Return the job of that name, or else a deleted one. `NAME@UID` picks a deleted one."""
        try:
            return self.get(name)
        except NotFound:
            if not (job := pick_job(self.deleted_jobs(), name)):
                raise
        return job

    def plan_of(self, job: StoredJob, *, for_helper: bool = False) -> Plan | None:
        """Return the job's plan, or with `for_helper` that of its helper pods. None if invalid."""
        with contextlib.suppress(InvalidInput):
            if runtime := self.runtime_of(job):
                return (helper_plan if for_helper else plan)(parse(TrainJob, job.body), runtime)
        return None

    def require_volume(self, job: StoredJob) -> Volume:
        if not (volume := self.volume(job)):
            problem = f'job "{job.name}" has no volume'
            raise Refused("", f"{problem}; only files under {OUTPUT_PATH} on a PVC are kept")
        return volume

    def _sharing(self, job: StoredJob, pvc: str) -> Sequence[StoredJob]:
        """Return the other jobs, deleted or not, that use a PVC of that name."""
        others = (j for j in [*self.list(), *self.deleted_jobs()] if j.uid != job.uid)
        return [j for j in others if j.status.claim and j.status.claim.name == pvc]

    def _in_use(self, job: StoredJob, pvc: str, others: Collection[str]) -> Refused:
        problem = f'PVC "{pvc}" also holds the work of {", ".join(sorted(others))}'
        return Refused(job.reference, f"{problem}; delete that first")

    def _name_taken(self, name: str) -> NameTaken:
        fix = "rename this one, or delete that one (shunter run --replace does so)"
        return NameTaken("metadata.name", f'a job "{name}" exists {self.place}; {fix}')

    def _no_such_job(self, name: str) -> NotFound:
        problem = f'there is no job "{name}" {self.place}'
        return NotFound("", f"{problem}; `shunter list` lists the jobs")


def pick_job(deleted: Sequence[StoredJob], reference: str) -> StoredJob | None:
    """Return the job that NAME or NAME@UID matches. Refuse if several do."""
    name, _, uid = reference.partition("@")
    found = [job for job in deleted if job.name == name and job.uid.startswith(uid)]
    if len(found) > 1:
        choices = ", ".join(job.reference for job in found)
        raise Refused("", f'several deleted jobs are named "{name}"; use one of: {choices}')
    return found[0] if found else None


def as_deleted(body: Manifest, status: TrainJobStatus, *, is_whole: bool = True) -> StoredJob:
    message = "the job was deleted, and its results or checkpoints were kept"
    kept = status.model_dump(include={"claim", "jobs_status", "finished_jobs", "checkpoint"})
    deleted = TrainJobStatus(**kept, phase=Phase.DELETED.value, message=message)
    return StoredJob(body | {"status": deleted.manifest()}, is_whole)


def unknown_runtime(field: str, name: str, known: Sequence[Runtime]) -> NotFound:
    fix = suggestion(name, [r.name for r in known]) if known else "install Shunter's runtimes"
    return NotFound(field, f'there is no runtime "{name}"; {fix}')
