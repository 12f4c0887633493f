"""Plays the kubelet and the users of many TrainJobs, each to a script, and notes what ran."""

import contextlib
import threading
from dataclasses import dataclass, field

import urllib3

from shunter.api import names
from shunter.api.errors import BackendError
from shunter.backends.kubernetes.connection import ApiError
from tests.support.builders import runtime, step, train_job
from tests.support.pods import EVICTED, ended_pod, report

BUDGET = 2
_UNSCHEDULED = {"schedulerName": "nobody"}
_NODE = step("node", pod=_UNSCHEDULED, after=["prepare"])
# Only one has a claim: there are few volumes, and each unbound claim keeps the cluster busy.
RUNTIMES = [
    runtime(step("prepare", pod=_UNSCHEDULED), _NODE),
    runtime(
        step("prepare", pod=_UNSCHEDULED, claim=True),
        _NODE,
        name="policy",
        failurePolicy={"maxRestarts": BUDGET},
    ),
]
_ENDINGS = ("Complete", "Failed")


@dataclass
class Script:
    """What befalls each run of the trainer, and how the TrainJob must then end."""

    name: str
    nodes: int
    has_policy: bool
    fates: list = field(default_factory=list)
    reason: str = ""
    restarts: int = 0
    counted: int = 0
    runs: dict = field(default_factory=lambda: {"prepare": [], "node": []})
    """The UIDs of the Jobs that had pods."""

    @classmethod
    def drawn(cls, name, random):
        script = cls(name, random.choice([1, 1, 2]), random.random() < 0.2)
        weights = {"succeed": 12, "crash": 6, "evict": 2, "vanish": 2, "suspend": 2}
        weights |= {"last": 1, "abandon": 1}
        while not script.reason:
            script.add(*random.choices(list(weights), weights.values()))
        return script

    def add(self, fate):
        self.fates.append(fate)
        counts = self.has_policy or fate == "crash"
        if fate in ("succeed", "abandon"):
            self.reason = "AllJobsCompleted" if fate == "succeed" else "deleted"
        elif fate == "last" and not self.has_policy:
            self.reason = "FailedJobs"
        elif fate != "suspend" and counts and self.counted == BUDGET:
            self.reason = "ReachedMaxRestarts"
        elif fate != "suspend":
            self.restarts, self.counted = self.restarts + 1, self.counted + counts

    def manifest(self):
        annotations = {} if self.has_policy else {"shunter/max-restarts": str(BUDGET)}
        job = train_job(self.name, annotations=annotations, trainer={"numNodes": self.nodes})
        job["spec"]["runtimeRef"]["name"] = "policy" if self.has_policy else "test"
        return job


def _is_active(status):
    return any(step["active"] for step in status["jobsStatus"])


class Driver:
    """All that it does may be done twice, since the API server may die before it answers."""

    def __init__(self, namespace, scripts):
        self._namespace, self._api = namespace, namespace.cluster.api
        self.scripts = {script.name: script for script in scripts}
        self._unborn, self._stop = list(scripts), threading.Event()
        self._prepared, self._suspended = set(), set()
        self.allowed, self.faults, self.endings = 0, [], {}

    @contextlib.contextmanager
    def playing(self):
        (thread := threading.Thread(target=self._play)).start()
        try:
            yield self
        finally:
            self._stop.set()
            thread.join()

    def _play(self):
        while not self._stop.wait(1):
            try:
                self._submit()
                self._use()
                path = self._namespace.path("Pod")
                for pod in self._api.items(path, fieldSelector="status.phase=Pending"):
                    with contextlib.suppress(ApiError):  # it has just gone
                        self._run(pod)
            except (BackendError, urllib3.exceptions.HTTPError):
                continue  # the API server is down
            except Exception as error:
                self.faults.append(repr(error))

    def _submit(self):
        while self._unborn and len(self.scripts) - len(self._unborn) < self.allowed:
            try:
                self._api.request(
                    "POST", self._namespace.path("TrainJob"), self._unborn[0].manifest()
                )
            except ApiError as error:
                if error.code != 409:
                    raise
            self._unborn.pop(0)

    def _use(self):
        jobs = {job["metadata"]["name"]: job for job in self._namespace.list("TrainJob")}
        for name in list(self.scripts)[: len(self.scripts) - len(self._unborn)]:
            status = jobs[name].get("status", {}) if name in jobs else {"reason": "deleted"}
            counts = status.get("restarts"), status.get("countedRestarts", 0)
            if name in self.endings or name not in jobs or status.get("phase") in _ENDINGS:
                ending = (status.get("reason"), *counts)
                if self.endings.setdefault(name, ending) != ending:
                    self.faults.append(f"{name} went from {self.endings[name]} to {ending}")
            elif status.get("phase") == "Suspended" and not _is_active(status):
                self._namespace.patch(name, suspend=False)

    def _run(self, pod):
        labels, owners = pod["metadata"]["labels"], pod["metadata"].get("ownerReferences")
        if "deletionTimestamp" in pod["metadata"] or not owners:
            return
        script, step_name = self.scripts[labels[names.TRAINJOB_LABEL]], labels[names.STEP_LABEL]
        runs, run = script.runs[step_name], owners[0]["uid"]
        if run not in runs:
            runs.append(run)
        if step_name == "prepare":
            self._prepared.add(script.name)
        elif script.name not in self._prepared:
            self.faults.append(f"{script.name} trained before it was prepared")
        fate = "succeed"
        if step_name == "node" and runs.index(run) < len(script.fates):
            fate = script.fates[runs.index(run)]
        if fate == "succeed":
            self._namespace.set_pod_status(pod, ended_pod(pod, 0))
        elif labels[names.POD_INDEX_LABEL] == str(script.nodes - 1):
            self._befall(pod, script, fate, run)

    def _befall(self, pod, script, fate, run):
        if fate in ("crash", "last"):
            trouble = "lasting" if fate == "last" else "error"
            words = report(trouble=trouble, message="it broke", step=1, stepped=True)
            self._namespace.set_pod_status(pod, ended_pod(pod, 1, words))
        elif fate in ("evict", "vanish"):
            if fate == "evict":
                self._namespace.set_pod_status(pod, {"conditions": [EVICTED]})
            self._namespace.delete("Pod", pod["metadata"]["name"])
        elif fate == "abandon":
            self._namespace.delete("TrainJob", script.name)
        elif run not in self._suspended:
            self._namespace.patch(script.name, suspend=True)
            self._suspended.add(run)
