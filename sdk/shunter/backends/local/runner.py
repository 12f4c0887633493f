"""The operator's part in a local run: one process that observes, decides and acts until the end."""

import random
import signal
import socket
import sys
import time
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from shunter.api.base import Manifest, parse
from shunter.api.errors import BackendError, InvalidInput
from shunter.api.status import Phase, TrainJobStatus, timestamp
from shunter.backends.local.endpoint import LocalEndpoint
from shunter.backends.local.interruption import interrupted
from shunter.backends.local.output import note_copy, requested_output, write_output
from shunter.backends.local.pods import LocalJob, LocalPod
from shunter.backends.local.processes import end_marked
from shunter.backends.local.programs import LOOPBACK, Translator
from shunter.backends.local.run_folder import Damaged, RunFolder, read_stored, write_stored
from shunter.backends.local.stored import plan_of_run
from shunter.lifecycle.actions import Action, Create, Delete, StopPod, SuspendJob
from shunter.lifecycle.decide import decide
from shunter.lifecycle.events import announcements
from shunter.lifecycle.observed import Child, ClaimState, Observed
from shunter.lifecycle.progress import with_reports
from shunter.lifecycle.sidecars import stop_sidecars
from shunter.lifecycle.step_states import Tally
from shunter.planning.plan import Plan
from shunter.planning.progress import with_reporting
from shunter.protocol.history import stamped

_TICK_SECONDS = 0.05
_HISTORY = 200  # pods and events kept of a run that restarts again and again


class Runner:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._request: Manifest = {}
        self._plan = self._current_plan()
        self._uid = self._plan.job.metadata.uid
        self._endpoint = LocalEndpoint(run, self._plan.job.metadata.namespace, self._plan.job.name)
        self._translator = Translator(run, Path(self._request["folder"]), _free_port())
        earlier = read_stored(run.state)  # of a run that is being resumed
        self._status = parse(TrainJobStatus, earlier.get("status", {}))
        self._earlier_pods: list[Manifest] = earlier.get("pods", [])[-_HISTORY:]
        self._jobs: dict[str, LocalJob] = {}
        self._past_pods: list[LocalPod] = []
        self._events: list[Manifest] = earlier.get("events", [])
        self._written: Manifest = {}
        self.interrupted = False

    def run(self) -> None:
        try:
            self._follow_plan()
        finally:
            for job in self._jobs.values():
                job.stop()
            end_marked(f"{self._uid}/")
            self._status = self._endpoint.store(self._status, at_once=True)
            if not self._status.ending:
                tally = Tally(self._current_plan(), self._observe())
                status = interrupted(with_reports(tally, self._status), self._request["job"])
                self._set_status(status)
            elif self._status.phase == Phase.COMPLETE:
                self._write_output()
            self._write_state()

    def _write_output(self) -> None:
        """`shunter run` tries again after a failure, and reports it."""
        output, claim = requested_output(self._run), self._status.claim
        if not output or not claim:
            return
        results = self._run.claim(claim.name) / (claim.folder or "") / "output"
        try:
            if results.is_dir():
                write_output(output, results, self._uid)
                note_copy(self._run, output.directory)
        except (InvalidInput, BackendError, OSError) as error:
            print(f"cannot write --output: {error}", file=sys.stderr)

    def _follow_plan(self) -> None:
        decided_on, wake_at = None, None
        while not self.interrupted:
            self._plan = self._current_plan()
            self._status = self._endpoint.store(self._status)
            facts, now = (self._plan, self._observe()), datetime.now(UTC)
            if facts == decided_on and not (wake_at and wake_at <= now):
                time.sleep(_TICK_SECONDS)
                continue
            decision = decide(*facts, now)
            decided_on, wake_at = facts, decision.wake_at
            self._set_status(decision.status)
            for stop in stop_sidecars(self._uid, decision.status, facts[1]):
                self._act(stop)
            if decision.status.ending:
                return  # written once every process has gone, so that a finished job is quiet
            self._write_state()
            for action in decision.actions:
                self._act(action)

    def _current_plan(self) -> Plan:
        """Made anew when the client has changed the TrainJob, as it does to suspend it."""
        try:
            request = read_stored(self._run.request)
        except Damaged:
            return self._plan
        if not request:
            self.interrupted = True  # its folder was removed by hand
        if not request or request == self._request:
            return self._plan
        self._request = request
        return plan_of_run(request)

    def _observe(self) -> Observed:
        plan = self._plan
        claims = {name: ClaimState(name=name) for name in plan.mounted_claims}
        for claim in plan.claims:
            name = claim["metadata"]["name"]
            claims[name] = ClaimState(name=name, owner_uid=self._uid)
        service = plan.service["metadata"]["name"] if plan.service else ""
        return Observed(
            status=self._status,
            jobs={name: job.observe() for name, job in self._jobs.items()},
            pods=[pod.state for job in self._jobs.values() for pod in job.pods],
            is_local=True,
            claims=claims,
            services={service: Child(name=service)},
        )

    def _act(self, action: Action) -> None:
        match action:
            case Create({"kind": "Job", "metadata": {"name": name}} as manifest):
                manifest = with_reporting(manifest, self._endpoint.address)
                self._jobs[name] = LocalJob(manifest, self._uid, self._translator)
            case StopPod(name):
                pods = (pod for job in self._jobs.values() for pod in job.pods)
                next(pod for pod in pods if pod.state.name == name).expire()
            case SuspendJob(name):
                self._jobs[name].suspend()
            case Delete("Job", name):
                job = self._jobs.pop(name)
                job.stop()
                self._past_pods = [*self._past_pods, *job.pods][-_HISTORY:]

    def _set_status(self, status: TrainJobStatus) -> None:
        self._events += [
            {
                "involvedObject": {"kind": "TrainJob", "name": self._plan.job.name},
                "reason": news.reason,
                "message": news.message,
                "firstTimestamp": timestamp(datetime.now(UTC)),
            }
            for news in announcements(self._status, status)
        ]
        pods = [pod.state for job in self._jobs.values() for pod in job.pods]
        activities = {pod.step: pod.report.activity for pod in pods if pod.report}
        self._status = stamped(self._status, status, activities, datetime.now(UTC))

    def _write_state(self) -> None:
        pods = [*self._past_pods, *(pod for job in self._jobs.values() for pod in job.pods)]
        state = {
            "status": self._status.manifest(),
            "pods": self._earlier_pods
            + [
                {
                    "state": asdict(replace(pod.state, log="", report=None, lingering=None)),
                    "resources": pod.resources,
                }
                for pod in pods
            ],
            "events": self._events[-_HISTORY:],
        }
        if state != self._written and self._run.path.exists():
            write_stored(self._run.state, state)
            self._written = state


def _free_port() -> int:
    """Below the range that outgoing connections use: it must stay free during the downloads."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port := random.randrange(20_000, 29_000))):
                return port


def main() -> None:
    runner = Runner(RunFolder(Path(sys.argv[1])))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(runner, "interrupted", True))
    runner.run()


if __name__ == "__main__":
    main()
