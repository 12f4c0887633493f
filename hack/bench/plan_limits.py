"""python -m hack.bench.plan_limits: one pass of the operator's rules near the size limits."""

import time
import tracemalloc
from datetime import UTC, datetime

from shunter.api.base import Manifest
from shunter.api.names import API_VERSION
from shunter.api.status import TrainJobStatus
from shunter.lifecycle.observed import Observed
from shunter.lifecycle.reconcile import reconcile

# Replicas, and variables in each. The last is past the limits.
_CASES = [(1, 8200), (8, 8200), (1000, 58), (999, 3000)]
_JOB = {
    "apiVersion": API_VERSION,
    "kind": "TrainJob",
    "metadata": {"name": "job", "uid": "uid", "creationTimestamp": "2026-01-01T00:00:00Z"},
    "spec": {"runtimeRef": {"name": "large"}},
}


def _runtime(replicas: int, variables: int) -> Manifest:
    env = [{"name": f"V{number}", "value": "x"} for number in range(variables)]
    pod = {"spec": {"containers": [{"name": "a", "env": env}]}}
    step = {"name": "a", "replicas": replicas, "template": {"spec": {"template": pod}}}
    return {
        "apiVersion": API_VERSION,
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": "large"},
        "spec": {"template": {"spec": {"replicatedJobs": [step]}}},
    }


def _one_pass(runtime: Manifest) -> TrainJobStatus:
    return reconcile(_JOB, runtime, Observed(status=TrainJobStatus()), datetime.now(UTC)).status


def main() -> None:
    _one_pass(_runtime(1, 1))  # builds the models
    for replicas, variables in _CASES:
        runtime, began = _runtime(replicas, variables), time.process_time()
        phase = _one_pass(runtime).phase
        seconds = time.process_time() - began
        tracemalloc.start()  # in a second pass, as it slows Python down
        _one_pass(_runtime(replicas, variables + 1))
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"{replicas} x {variables} variables: {phase}, {seconds:.2f} s, {peak:.0f} MiB")


if __name__ == "__main__":
    main()
