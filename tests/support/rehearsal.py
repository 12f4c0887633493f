"""Feeds `decide` its own results, with Jobs that end when a test says so."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from shunter.api.status import TrainJobStatus
from shunter.lifecycle.actions import Apply, Create, Delete, SuspendJob
from shunter.lifecycle.decide import decide
from shunter.lifecycle.observed import JobFailure, Observed, child_state, claim_state, job_state
from tests.support.builders import planned

_STATES = {"Job": job_state, "Service": child_state, "PersistentVolumeClaim": claim_state}
EVICTED = {
    "type": "DisruptionTarget",
    "status": "True",
    "reason": "EvictionByEvictionAPI",
    "message": "evicting",
}


def report(**fields):
    """A trainer's termination message."""
    return json.dumps({"shunter_report": 1, **fields})


def ended_pod(pod, code, message="", reason="Error", time=None):
    """The status that a kubelet gives a pod whose container has ended."""
    ended = {"exitCode": code, "message": message, "reason": reason, "finishedAt": time}
    container = {"name": pod["spec"]["containers"][0]["name"], "state": {"terminated": ended}}
    required = {"image": "", "imageID": "", "ready": False, "restartCount": 0}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container | required]}


class Rehearsal:
    def __init__(self, job, runtime):
        self.job, self.runtime = job, runtime
        self.status, self.now = TrainJobStatus(), datetime(2026, 1, 1, tzinfo=UTC)
        self.objects = {kind: {} for kind in _STATES}
        self.jobs, self.claims = self.objects["Job"], self.objects["PersistentVolumeClaim"]
        self.created, self.applied, self.facts = [], [], {}

    def decide(self):
        self.plan = planned(self.job, self.runtime)
        services = self.objects["Service"]
        observed = Observed(
            status=self.status,
            jobs=dict(self.jobs),
            claims=self.claims,
            services=services,
            own_claims=list(self.claims.values()),
            own_services=list(services.values()),
            **self.facts,
        )
        return decide(self.plan, observed, self.now)

    def settle(self):
        for _ in range(10):
            decision = self.decide()
            if decision.status == self.status and not decision.actions:
                return self
            self.status = decision.status
            for action in decision.actions:
                self.act(action)
        raise AssertionError(f"decide does not come to rest: {decision}")

    def act(self, action):
        match action:
            case Create({"kind": kind, "metadata": metadata} as manifest):
                assert metadata["name"] not in self.objects[kind]
                body = manifest | {"metadata": metadata | {"uid": f"uid-{len(self.created)}"}}
                self.objects[kind][metadata["name"]] = state = _STATES[kind](body)
                self.created.append(state)
            case Apply(manifest):
                self.applied.append(manifest)
            case Delete(kind, name, uid):
                assert self.objects[kind].pop(name).uid == uid
            case SuspendJob(name):
                self.jobs[name] = replace(
                    self.jobs[name], suspended=True, active=False, ready=False
                )

    def change(self, step, index=0, **fields):
        name = f"job-{step}-{index}"
        self.jobs[name] = replace(self.jobs[name], **fields)
        return self.settle()

    def complete(self, step, index=0):
        return self.change(step, index, complete=True, active=False)

    def fail(self, step, index=0, reason="BackoffLimitExceeded", message="gave up"):
        return self.change(
            step, index, active=False, failure=JobFailure(reason=reason, message=message)
        )

    def suspend(self, suspended=True):
        self.job["spec"]["suspend"] = suspended
        return self.settle()

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.settle()

    @property
    def unfinished(self):
        return sorted(job.step for job in self.jobs.values() if not job.finished)

    @property
    def ending(self):
        return self.status.ending and (self.status.ending.type, self.status.ending.reason)

    def counts(self, counter):
        return {step.name: getattr(step, counter) for step in self.status.jobs_status}
