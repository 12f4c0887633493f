"""Starts, reads and ends the runs under $SHUNTER_HOME."""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from shunter.api.annotations import RESUME_FROM
from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import CHECKPOINTS_FOLDER, MASTER_PORT
from shunter.api.runtime import Runtime
from shunter.api.status import ClaimChoice, Contents, TrainJobStatus, timestamp
from shunter.api.trainjob import DNS_LABEL, TrainJob
from shunter.backends.base import (
    BackendError,
    Output,
    Pod,
    Refused,
    StoredJob,
    Submission,
    as_deleted,
    in_use,
    name_taken,
    no_such_job,
    runtime_for,
)
from shunter.backends.local.growing_log import lines_until
from shunter.backends.local.interruption import reopened
from shunter.backends.local.launching import POLL_SECONDS, launch, start_runner, stop_runner
from shunter.backends.local.output import note_copy, request_output, requested_output
from shunter.backends.local.pods import LocalJob
from shunter.backends.local.preflight import (
    check_inputs_survive,
    check_runs_here,
    with_absolute_addresses,
    with_the_gpus_here,
)
from shunter.backends.local.processes import GRACE_SECONDS
from shunter.backends.local.programs import Translator
from shunter.backends.local.run_folder import (
    Damaged,
    RunFolder,
    read_stored,
    shunter_home,
    write_stored,
)
from shunter.backends.local.stored import plan_of_run, stored_job
from shunter.backends.shipped import ShippedRuntimes
from shunter.lifecycle.observed import ClaimState
from shunter.lifecycle.retention import INPUT_STEPS, contents, holds_work
from shunter.planning.plan import Plan, Step, preview
from shunter.protocol import cache
from shunter.protocol.cache import Holding
from shunter.protocol.history import History, with_timeline

_TIME_TO_SAVE = 600
_PODS = TypeAdapter(list[Pod])


class LocalBackend(ShippedRuntimes):
    place = "on this machine"

    def __init__(self) -> None:
        self._runs, self._deleted = shunter_home() / "runs", shunter_home() / "deleted"

    def check(self, submission: Submission) -> TrainJob:
        job = self._plan(submission).job
        check_inputs_survive(job, self._runs / job.name)
        return job

    def submit(self, submission: Submission) -> None:
        plan = self._plan(submission)
        run = RunFolder(self._runs / plan.job.name)
        self._runs.mkdir(parents=True, exist_ok=True)
        try:
            run.path.mkdir(mode=0o700)  # it may hold tokens
        except FileExistsError:
            raise name_taken(plan.job.name, self.place) from None
        launch(run, plan, runtime_for(submission, self), submission)

    def _plan(self, submission: Submission) -> Plan:
        runtime = runtime_for(submission, self)
        body = with_absolute_addresses(submission.job, submission.folder).manifest()
        body.pop("status", None)
        body["metadata"] |= {
            "uid": str(uuid.uuid4()),
            "creationTimestamp": timestamp(datetime.now(UTC)),
        }
        plan = preview(parse(TrainJob, body), runtime)
        if (job := with_the_gpus_here(plan)) is not plan.job:
            plan = preview(job, runtime)
        check_runs_here(plan)
        return plan

    def job(self, name: str) -> StoredJob:
        if not (job := stored_job(self._run(name))):
            raise no_such_job(name, self.place)
        return job

    def jobs(self) -> list[StoredJob]:
        return _oldest_first(stored_job(RunFolder(p.parent)) for p in self._runs.glob("*/run.json"))

    def deleted_jobs(self) -> list[StoredJob]:
        found = (stored_job(RunFolder(path.parent)) for path in self._deleted.glob("*/run.json"))
        jobs = (as_deleted(job.body, job.status) for job in _oldest_first(found))
        return [job for job in jobs if self.claim_of(job)]

    def runtime_of(self, job: StoredJob) -> Runtime | None:
        with contextlib.suppress(BackendError, InvalidInput, KeyError):
            return parse(Runtime, read_stored(self._run_of(job).request)["runtime"])
        return None

    def pods(self, job: StoredJob) -> list[Pod]:
        with contextlib.suppress(Damaged, ValidationError):
            return _PODS.validate_python(read_stored(self._run_of(job).state).get("pods", []))
        return []

    def logs(self, job: StoredJob, pod: Pod, *, follow: bool) -> Iterator[str]:
        run = self._run_of(job)

        def is_over() -> bool:
            states = (other.state for other in self.pods(job) if other.state.name == pod.state.name)
            return not follow or not run.has_runner() or all(state.finished for state in states)

        yield from lines_until(is_over, run.log(pod.state.name))

    def events(self, job: StoredJob) -> list[Manifest]:
        with contextlib.suppress(Damaged):
            return list(read_stored(self._run_of(job).state).get("events", []))
        return []

    def history(self, job: StoredJob) -> History:
        return with_timeline(self._run_of(job).stored_history(), job.status)

    def set_suspended(self, name: str, suspended: bool) -> None:
        run, job = self._run(name), self.job(name)
        if suspended or run.has_runner() or job.status.ending:
            _write_suspend(run, suspended)
        else:  # the runner ended with its `shunter run`, or with the machine
            self._restart(run, job, job.status)

    def set_nodes(self, name: str, nodes: int) -> None:
        path = self._run(name).request
        request = read_stored(path)
        request["job"]["spec"].setdefault("trainer", {})["numNodes"] = nodes
        check_runs_here(plan_of_run(request))
        write_stored(path, request)

    def has_runner(self, job: StoredJob) -> bool:
        return self._run_of(job).has_runner()

    def reopen(self, name: str) -> None:
        """Gives a failed or interrupted run a new runner, and a whole budget of restarts."""
        job = self.job(name)
        self._restart(self._run(name), job, reopened(job.status))

    def _restart(self, run: RunFolder, job: StoredJob, status: TrainJobStatus) -> None:
        self.stop(job.name)
        with run.lock() as lock:
            state = read_stored(run.state)
            for pod in state.get("pods", []):
                if pod["state"]["phase"] == "Running":
                    pod["state"]["phase"] = "Failed"
            write_stored(run.state, state | {"status": status.manifest()})
            _write_suspend(run, False)
            start_runner(run, job.uid, lock.fileno())

    def stop(self, name: str, seconds: float = _TIME_TO_SAVE) -> None:
        """Ends every process of the run, and keeps its files."""
        if job := stored_job(run := self._run(name)):
            stop_runner(run, job.uid, seconds)

    def annotate(self, job: StoredJob, annotations: Mapping[str, str]) -> None:
        request = read_stored(path := self._run_of(job).request)
        request["job"]["metadata"].setdefault("annotations", {}).update(annotations)
        write_stored(path, request)

    def claim_of(self, job: StoredJob) -> ClaimState | None:
        if not (choice := job.status.claim) or not self._volume(job, choice).is_dir():
            return None
        is_own = self._run_of(job).own_claim(choice.name).is_dir()
        return ClaimState(name=choice.name, owner_uid=job.uid if is_own else "")

    def wrote_nothing(self, job: StoredJob) -> bool:
        if not (choice := job.status.claim):
            return True
        files = (names for _, _, names in os.walk(self._volume(job, choice)))
        return not self.has_runner(job) and not any(files)

    def wrote_outside_output(self, job: StoredJob) -> bool:
        """Whether a user's own code left files that no copy of its results has."""
        status = job.status
        starts = [span.started for span in status.spans or [] if span.step not in INPUT_STEPS]
        if not status.claim or contents(status) != Contents.FILES or not starts:
            return False
        since = datetime.fromisoformat(min(starts)).timestamp() + 1  # which was rounded down
        tops = (top for top in self._volume(job, status.claim).iterdir() if top.name != "output")
        paths = (path for top in tops for path in [top, *top.rglob("*")])
        return any(path.is_file() and path.stat().st_mtime > since for path in paths)

    def delete(self, job: StoredJob, *, keep: bool) -> bool:
        """A run that is kept moves out of the way, so that its name is free."""
        self.stop(job.name, _TIME_TO_SAVE if keep else 3 * GRACE_SECONDS)
        run = self._run(job.name)
        ended = stored_job(run) or job
        if not keep or not holds_work(ended.status) or self.wrote_nothing(ended):
            shutil.rmtree(run.path)
            return False
        for scratch in ("secrets", "scratch"):
            shutil.rmtree(run.path / scratch, ignore_errors=True)
        self._deleted.mkdir(exist_ok=True)
        run.path.rename(kept := self._deleted / f"{job.name}@{job.uid}")
        for other, source in self._resuming_from(run):
            self.annotate(other, {RESUME_FROM: f"file://{kept / source.relative_to(run.path)}"})
        return True

    def remove_kept(self, job: StoredJob) -> None:
        run, choice = self._run_of(job), job.status.claim
        if choice and (waiting := self._resuming_from(run)):
            raise in_use(job, choice.name, [other.name for other, _ in waiting])
        if choice and choice.folder:
            shutil.rmtree(self._volume(job, choice))
        elif choice and not run.own_claim(choice.name).is_dir():
            jobs = [*self.jobs(), *self.deleted_jobs()]
            users = [j for j in jobs if j.status.claim and j.status.claim.name == choice.name]
            volume = self._volume(job, choice)
            shared = (j for j in users if self._run_of(j).claim(choice.name) == volume)
            if others := {j.reference for j in shared if j.uid != job.uid}:
                raise in_use(job, choice.name, others)
            volume.unlink() if volume.is_symlink() else shutil.rmtree(volume)
        shutil.rmtree(run.path)

    def results(self, job: StoredJob) -> str | None:
        claim = job.status.claim
        return str(self._volume(job, claim) / "output") if claim else None

    def run_again(self, job: StoredJob, step: Step) -> Iterator[str]:
        run = self._run_of(job)
        folder = Path(read_stored(run.request)["folder"])
        translator = Translator(run, folder if folder.is_dir() else run.path, MASTER_PORT)
        again = LocalJob(step.jobs[0], job.uid, translator)
        try:
            while not again.observe().finished:
                time.sleep(POLL_SECONDS)
        finally:
            again.stop()
        pod = again.pods[0].state
        yield from run.log(pod.name).read_text(errors="replace").splitlines()
        if pod.exit:
            raise BackendError(f"{step.name} failed")

    def holdings(self, claim: str | None, remove: Sequence[str] = ()) -> list[Holding]:
        if claim:
            raise Refused("--claim", "is for a cluster; drop it, or set KUBECONFIG")
        home = self._runs.parent
        return cache.remove(home, remove) if remove else cache.holdings(home)

    def successor(self, job: StoredJob, body: Manifest) -> Submission:
        request = read_stored((run := self._run_of(job)).request)
        secrets = {
            folder.name: {key.name: key.read_text(encoding="utf-8") for key in folder.iterdir()}
            for folder in run.path.glob("secrets/*")
        }
        runtime = parse(Runtime, request["runtime"])
        return Submission(parse(TrainJob, body), [runtime], secrets, Path(request["folder"]))

    def lend_checkpoints(self, job: StoredJob, claim: ClaimChoice) -> dict[str, str]:
        return {RESUME_FROM: f"file://{self._volume(job, claim) / CHECKPOINTS_FOLDER}"}

    def output_of(self, job: StoredJob) -> Output | None:
        return requested_output(self._run_of(job))

    def set_output(self, job: StoredJob, output: Output) -> None:
        request_output(self._run_of(job), output)

    def note_copy(self, job: StoredJob, folder: Path) -> None:
        note_copy(self._run_of(job), folder)

    def noted_copy(self, job: StoredJob) -> Path | None:
        with contextlib.suppress(Damaged):
            folder = read_stored(self._run_of(job).copy).get("folder")
            return Path(folder) if folder else None
        return None

    def _resuming_from(self, run: RunFolder) -> list[tuple[StoredJob, Path]]:
        """The jobs that have yet to fetch a checkpoint from that run."""
        waiting = (job for job in self.jobs() if not holds_work(job.status))
        uris = (
            (j, j.body["metadata"].get("annotations", {}).get(RESUME_FROM, "")) for j in waiting
        )
        sources = ((job, Path(uri.removeprefix("file://"))) for job, uri in uris)
        return [(job, source) for job, source in sources if source.is_relative_to(run.path)]

    def _volume(self, job: StoredJob, claim: ClaimChoice) -> Path:
        return self._run_of(job).claim(claim.name) / (claim.folder or "")

    def _run_of(self, job: StoredJob) -> RunFolder:
        if job.is_deleted:
            return RunFolder(self._deleted / f"{job.name}@{job.uid}")
        return self._run(job.name)

    def _run(self, name: str) -> RunFolder:
        if not re.fullmatch(DNS_LABEL, name) or not (self._runs / name[:100]).is_dir():
            raise no_such_job(name, self.place)
        return RunFolder(self._runs / name)


def _write_suspend(run: RunFolder, suspended: bool) -> None:
    request = read_stored(run.request)
    request["job"]["spec"]["suspend"] = suspended
    write_stored(run.request, request)


def _oldest_first(jobs: Iterable[StoredJob | None]) -> list[StoredJob]:
    return sorted(filter(None, jobs), key=lambda job: job.body["metadata"]["creationTimestamp"])
