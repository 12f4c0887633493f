"""200 TrainJobs, while the operator, the API server and the watches between them fail."""

import contextlib
import os
import random
import time
from collections import Counter

import pytest

from shunter.backends.kubernetes.backend import KubernetesBackend
from tests.chaos.driver import RUNTIMES, Driver, Script
from tests.chaos.ground import Replica, own_control_plane, restart_api_server
from tests.chaos.proxy import Proxy
from tests.support.cluster import Namespace
from tests.support.commands import eventually

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1200)]
SEED, JOBS = int(os.environ.get("CHAOS_SEED") or 0), 200
CHILDREN = ["Job", "Pod", "Service", "ConfigMap", "PersistentVolumeClaim"]


class Mayhem:
    def __init__(self, cluster, proxy, driver, random):
        self._cluster, self._proxy, self._driver, self._random = cluster, proxy, driver, random
        self.replicas, self._began = [], time.monotonic()

    def say(self, text):
        ended = len(self._driver.endings)
        print(f"{time.monotonic() - self._began:4.0f} s, {ended:3} ended: {text}", flush=True)

    def add_replica(self, *flags, until="ready"):
        log = self._cluster.work / f"operator-{len(self.replicas)}.log"
        self.replicas.append(replica := Replica(self._proxy.kubeconfig, log, *flags))
        return replica.start(until)

    def keep_working(self, jobs):
        """So that each fault meets jobs in every state."""
        self._driver.allowed += jobs
        time.sleep(self._random.uniform(1, 4))

    def without_a_lease(self):
        """A lone operator comes back at once, so it can be killed often."""
        operator = self.add_replica()
        faults = [*["kill"] * 8, *["expire"] * 2, "restart"]
        for fault in self._random.sample(faults, len(faults)):
            self.keep_working(13)
            self.say(fault)
            if fault == "restart":
                restart_api_server(self._cluster)
            elif fault == "expire":
                self.expire_watches()
            if fault == "kill" or not operator.is_working:
                operator.stop()
                operator.start()
        operator.stop()

    def expire_watches(self):
        self._proxy.await_watches()
        self._proxy.silence()  # what happens meanwhile, deletions too, is never told
        time.sleep(3)
        self._proxy.expire()

    def with_a_standby(self):
        """Returns the replica that works to the end, so that no restart hides what it missed."""
        flag = "--lease-namespace=kubeflow-system"
        leader = self.add_replica(flag)
        standby = self.add_replica(flag, until="waiting for the Lease")
        self.keep_working(20)
        assert not standby.is_working
        leader.stop()
        killed = time.monotonic()
        eventually(lambda: standby.is_working)
        self.say(f"the standby took over in {time.monotonic() - killed:.1f} s")

        self.keep_working(20)
        self.expire_watches()
        self.keep_working(JOBS)
        self._proxy.await_watches()
        silent = self._proxy.silence()
        self.say(f"{len(silent)} watches are silent")
        eventually(lambda: not silent & self._proxy.watches, 200)
        self.say("the operator has replaced them")
        return standby


def await_endings(driver):
    """For as long as jobs keep ending, so that a slow machine fails nothing."""
    with contextlib.suppress(AssertionError):  # the test goes on to say which job is stuck
        while (ended := len(driver.endings)) < JOBS:
            eventually(lambda: len(driver.endings) > ended, 120)


def holds(operator):
    """What its cache and its series still have of the jobs."""
    return [
        sample
        for sample in operator.samples()
        if "trainjob" in sample.labels
        or (sample.labels.get("kind") in ["TrainJob", *CHILDREN] and sample.value)
    ]


def test_every_job_ends_rightly_and_nothing_leaks(caplog):
    caplog.set_level("ERROR", "urllib3")  # it tells of each try while the API server is down
    print(f"\nCHAOS_SEED={SEED}")
    chance = random.Random(SEED)
    scripts = [Script.drawn(f"job-{number}", chance) for number in range(JOBS)]
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(own_control_plane())
        namespace = Namespace(cluster)
        namespace.apply(*RUNTIMES)
        account = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
        proxy = stack.enter_context(Proxy(account, SEED))
        proxy.lost_answers = 0.02
        driver = Driver(namespace, scripts)
        mayhem = Mayhem(cluster, proxy, driver, chance)
        stack.callback(lambda: [replica.stop() for replica in mayhem.replicas])

        with driver.playing():
            mayhem.without_a_lease()
            operator = mayhem.with_a_standby()
            await_endings(driver)
        mayhem.say(dict(Counter(reason for reason, *_ in driver.endings.values())))
        assert driver.faults == []
        for script in scripts:
            ending = driver.endings.get(script.name) or namespace.status(script.name)
            counts = (None, 0) if script.reason == "deleted" else (script.restarts, script.counted)
            assert ending == (script.reason, *counts), script
            assert [len(runs) for runs in script.runs.values()] == [1, len(script.fates)], script

        path = namespace.path("Pod")
        eventually(lambda: not cluster.api.items(path, fieldSelector="status.phase=Pending"))
        assert holds(operator)
        cluster.api.request("DELETE", namespace.path("TrainJob"))
        kept = sorted(f"initializer-{script.name}" for script in scripts if script.has_policy)
        eventually(lambda: not namespace.names("Job"), 180)
        assert len(KubernetesBackend(cluster.api, namespace.name).deleted_jobs()) == len(
            kept
        )  # each trained, and none was exported
        assert namespace.names("PersistentVolumeClaim") == kept
        cluster.api.request("DELETE", namespace.path("PersistentVolumeClaim"))
        eventually(lambda: not any(namespace.list(k, "shunter/trainjob") for k in CHILDREN), 180)
        with contextlib.suppress(AssertionError):
            eventually(lambda: not holds(operator), 30)
        assert holds(operator) == []
        mayhem.say(f"nothing is left, after {sum(s.restarts for s in scripts)} restarts")
    assert not any("the operator failed" in replica.past for replica in mayhem.replicas)
    assert "Traceback" not in operator.past
