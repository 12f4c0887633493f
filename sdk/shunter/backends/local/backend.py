"""The local backend: starts, reads and stops the runs under $SHUNTER_HOME."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from shunter.api.annotations import RESUME_FROM
from shunter.api.base import Manifest, parse
from shunter.api.errors import BackendError, InvalidInput
from shunter.api.names import MASTER_PORT
from shunter.api.runtime import Runtime
from shunter.api.status import TrainJobStatus
from shunter.api.trainjob import DNS_LABEL, TrainJob
from shunter.backends.base import Backend, Pod, Refused, StoredJob, Submission, as_deleted
from shunter.backends.local.pods import LocalJob
from shunter.backends.local.preflight import check_inputs_survive, check_runs_here, local_plan
from shunter.backends.local.processes import GRACE_SECONDS, launch, start_runner, stop_runner
from shunter.backends.local.programs import ContainerTranslator, gpus_per_node
from shunter.backends.local.run_directory import POLL_SECONDS, RunDirectory, shunter_home
from shunter.backends.local.status import plan_of_run, reopened, stored_job
from shunter.backends.local.volume import LocalVolume
from shunter.backends.results import Output
from shunter.backends.state_files import Damaged, read_stored, write_stored
from shunter.lifecycle.retention import holds_work
from shunter.planning.draft import merge_into
from shunter.planning.plan import Step
from shunter.protocol import cache
from shunter.protocol.cache import StoredEntry
from shunter.protocol.history import History, with_timeline
from shunter.training.topology import Topology

_SAVE_SECONDS = 600
_PODS = TypeAdapter(list[Pod])


def connect() -> Backend:
    return LocalBackend()


class LocalBackend(Backend):
    """The backend that runs TrainJobs as processes on this machine."""

    name, place = "local", "on this machine"
    shares_files = keeps_pod_logs = stops_on_detach = can_reopen = True

    def __init__(self) -> None:
        self._runs, self._deleted = shunter_home() / "runs", shunter_home() / "deleted"

    def check(self, submission: Submission) -> TrainJob:
        job = local_plan(submission, self.runtime_for(submission)).job
        check_inputs_survive(job, self._runs / job.name)
        return job

    def submit(self, submission: Submission) -> None:
        runtime = self.runtime_for(submission)
        plan = local_plan(submission, runtime)
        run = RunDirectory(self._runs / plan.job.name)
        self._runs.mkdir(parents=True, exist_ok=True)
        try:
            run.path.mkdir(mode=0o700)  # it may hold tokens
        except FileExistsError:
            raise self._name_taken(plan.job.name) from None
        launch(run, plan, runtime, submission)

    def get(self, name: str) -> StoredJob:
        if not (job := stored_job(self._run(name))):
            raise self._no_such_job(name)
        return job

    def list(self) -> Sequence[StoredJob]:
        return _jobs_in(self._runs)

    def deleted_jobs(self) -> Sequence[StoredJob]:
        jobs = (as_deleted(job.body, job.status) for job in _jobs_in(self._deleted))
        return [job for job in jobs if (volume := self.volume(job)) and volume.state()]

    def runtime_of(self, job: StoredJob) -> Runtime | None:
        with contextlib.suppress(BackendError, InvalidInput, KeyError):
            return parse(Runtime, read_stored(self._run_of(job).request)["runtime"])
        return None

    def pods(self, job: StoredJob) -> Sequence[Pod]:
        with contextlib.suppress(Damaged, ValidationError):
            return _PODS.validate_python(read_stored(self._run_of(job).state).get("pods", []))
        return []

    def logs(self, job: StoredJob, pod: Pod, *, follow: bool) -> Iterator[str]:
        run = self._run_of(job)

        def is_over() -> bool:
            states = (other.state for other in self.pods(job) if other.state.name == pod.state.name)
            return not follow or not run.has_runner() or all(state.finished for state in states)

        yield from run.log_lines(pod.state.name, is_over)

    def events(self, job: StoredJob) -> Sequence[Manifest]:
        with contextlib.suppress(Damaged):
            return list(read_stored(self._run_of(job).state).get("events", []))
        return []

    def history(self, job: StoredJob) -> History:
        return with_timeline(self._run_of(job).stored_history(), job.status)

    def volume(self, job: StoredJob) -> LocalVolume | None:
        choice = job.status.claim
        return LocalVolume(self._run_of(job), job, choice) if choice else None

    def patch(self, job: StoredJob, change: Manifest) -> None:
        run, current, spec = self._run(job.name), self._current(job), change.get("spec", {})
        request = read_stored(run.request)
        merge_into(request["job"], change)
        if "trainer" in spec:
            check_runs_here(plan_of_run(request))
        if spec.get("suspend") is False and not run.has_runner() and not current.status.ending:
            # The runner ended with its `shunter run`, or when the machine shut down.
            self._restart(current, current.status, request)
        else:
            write_stored(run.request, request)

    def reopen(self, job: StoredJob) -> None:
        request = read_stored(self._run_of(job).request)
        request["job"]["spec"]["suspend"] = False
        self._restart(job, reopened(self._current(job).status), request)

    def has_controller(self, job: StoredJob) -> bool:
        return self._run_of(job).has_runner()

    def detach(self, job: StoredJob) -> None:
        with contextlib.suppress(Refused):
            self.stop(self._current(job).name)

    def has_accelerators(self, topology: Topology) -> bool:
        return gpus_per_node(topology.nodes) > 0

    def _restart(self, job: StoredJob, status: TrainJobStatus, request: Manifest) -> None:
        self.stop(job.name)
        with (run := self._run_of(job)).lock() as lock:
            state = read_stored(run.state)
            for pod in state.get("pods", []):
                if pod["state"]["phase"] == "Running":
                    pod["state"]["phase"] = "Failed"
            write_stored(run.state, state | {"status": status.manifest()})
            write_stored(run.request, request)
            start_runner(run, job.uid, lock.fileno())

    def stop(self, name: str, seconds: float = _SAVE_SECONDS) -> None:
        """Stop every process of the run, and keep its files."""
        if job := stored_job(run := self._run(name)):
            stop_runner(run, job.uid, seconds)

    def delete(self, job: StoredJob, *, keep: bool) -> bool:
        """Delete a run. One that is kept moves to deleted/, which frees its name."""
        self.stop(self._current(job).name, _SAVE_SECONDS if keep else 3 * GRACE_SECONDS)
        run = self._run(job.name)
        ended = stored_job(run) or job
        volume = self.volume(ended)
        if not keep or not holds_work(ended.status) or not volume or volume.is_empty():
            shutil.rmtree(run.path)
            return False
        for scratch in ("secrets", "scratch"):
            shutil.rmtree(run.path / scratch, ignore_errors=True)
        self._deleted.mkdir(exist_ok=True)
        run.path.rename(kept := self._deleted / f"{job.name}@{job.uid}")
        for other, source in self._resuming_from(run):
            moved = {RESUME_FROM: f"file://{kept / source.relative_to(run.path)}"}
            self.patch(other, {"metadata": {"annotations": moved}})
        return True

    def remove_kept(self, job: StoredJob) -> None:
        run, choice = self._run_of(job), job.status.claim
        if choice and (waiting := self._resuming_from(run)):
            raise self._in_use(job, choice.name, [other.name for other, _ in waiting])
        if choice and choice.folder:
            shutil.rmtree(run.volume(choice.name) / choice.folder)
        elif choice and not run.own_volume(choice.name).is_dir():
            volume, users = run.volume(choice.name), self._sharing(job, choice.name)
            others = {j.reference for j in users if self._run_of(j).volume(choice.name) == volume}
            if others:
                raise self._in_use(job, choice.name, others)
            volume.unlink() if volume.is_symlink() else shutil.rmtree(volume)
        shutil.rmtree(run.path)

    def run_step(self, job: StoredJob, step: Step) -> Iterator[str]:
        run = self._run_of(job)
        directory = Path(read_stored(run.request)["folder"])
        directory = directory if directory.is_dir() else run.path
        again = LocalJob(step.jobs[0], job.uid, ContainerTranslator(run, directory, MASTER_PORT))
        try:
            while not again.observe().finished:
                time.sleep(POLL_SECONDS)
        finally:
            again.stop()
        pod = again.pods[0].state
        yield from run.log(pod.name).read_text(errors="replace").splitlines()
        if pod.exit:
            raise BackendError(f"{step.name} failed")

    def cache_entries(self, pvc: str | None, remove: Sequence[str] = ()) -> Sequence[StoredEntry]:
        if pvc:
            raise Refused("--claim", "is for a cluster; drop it, or set KUBECONFIG")
        home = self._runs.parent
        return cache.remove(home, remove) if remove else cache.stored_entries(home)

    def successor(self, job: StoredJob, body: Manifest) -> Submission:
        request = read_stored((run := self._run_of(job)).request)
        secrets = {
            secret.name: {key.name: key.read_text(encoding="utf-8") for key in secret.iterdir()}
            for secret in run.path.glob("secrets/*")
        }
        runtime = parse(Runtime, request["runtime"])
        return Submission(parse(TrainJob, body), [runtime], secrets, Path(request["folder"]))

    def output_of(self, job: StoredJob) -> Output | None:
        return self._run_of(job).output()

    def set_output(self, job: StoredJob, output: Output) -> None:
        self._run_of(job).set_output(output)

    def _resuming_from(self, run: RunDirectory) -> Sequence[tuple[StoredJob, Path]]:
        """Return the jobs that still have to fetch a checkpoint from that run."""
        waiting = (job for job in self.list() if not holds_work(job.status))
        uris = ((job, job.annotations.get(RESUME_FROM, "")) for job in waiting)
        sources = ((job, Path(uri.removeprefix("file://"))) for job, uri in uris)
        return [(job, source) for job, source in sources if source.is_relative_to(run.path)]

    def _current(self, job: StoredJob) -> StoredJob:
        """Read the job again. Refuse if another job has taken its name."""
        if (current := self.get(job.name)).uid != job.uid:
            raise Refused("", f'job "{job.name}" was replaced by another of that name')
        return current

    def _run_of(self, job: StoredJob) -> RunDirectory:
        if job.is_deleted:
            return RunDirectory(self._deleted / f"{job.name}@{job.uid}")
        return self._run(job.name)

    def _run(self, name: str) -> RunDirectory:
        if not re.fullmatch(DNS_LABEL, name) or not (self._runs / name[:100]).is_dir():
            raise self._no_such_job(name)
        return RunDirectory(self._runs / name)


def _jobs_in(directory: Path) -> Sequence[StoredJob]:
    jobs = (stored_job(RunDirectory(path.parent)) for path in directory.glob("*/run.json"))
    return sorted(filter(None, jobs), key=lambda job: job.created)
