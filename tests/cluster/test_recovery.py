"""A two-node job on real nodes recovers from faults."""

import json
import re
import subprocess

import pytest

from tests.support.cluster_finetune import s3_job, s3_secret, upload
from tests.support.commands import BIN, eventually, read_metrics, shunter
from tests.support.faults import after_more_steps, frozen, kill_while_saving, steps_done, worker
from tests.support.s3 import BUCKET
from tests.support.tiny import save_rows

pytestmark = pytest.mark.acceptance
STEPS = 900
ARGS = [f"max_steps={STEPS}", "global_batch_size=6", "optimizer.lr=1e-3", "save_every_n_steps=20"]


@pytest.fixture(scope="module")
def sources(s3, tiny_model, tmp_path_factory):
    return upload(s3, tiny_model, save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl"))


class Run:
    def __init__(self, namespace, sources, name="job", nodes=2, args=ARGS, **annotations):
        job = s3_job(sources, args, nodes)
        own = {f"shunter/{key.replace('_', '-')}": value for key, value in annotations.items()}
        job["metadata"] = {"name": name, "annotations": own}
        namespace.apply(job)
        namespace.wait(name, phase="Training", seconds=240)
        self.namespace, self.name = namespace, name
        self.workspace, self.attempt = namespace.volume(f"initializer-{name}"), 0

    def rank(self, rank):
        return worker(f"shunter resume {self.name} -n {self.namespace.name}", rank)

    def pod(self, index):
        pods = self.namespace.live_pods("node", self.name)
        return next(pod for pod in pods if pod["spec"]["hostname"].endswith(f"-{index}"))

    def goes_on(self, restarts, counted, cause=None):
        """Returns the status once the next attempt has trained for a while."""
        self.attempt += 1
        after_more_steps(self.workspace, self.attempt, 25, seconds=400)
        status = self.namespace.status(self.name)
        assert status["restarts"] == restarts, status
        assert status["countedRestarts"] == counted, status
        print(f"\n{(message := status['restartLog'][-1]['message'])}")
        assert not cause or re.search(cause, message)
        return status

    def suspend(self):
        self.namespace.patch(self.name, suspend=True)
        eventually(lambda: not self.namespace.pods("node", self.name))
        return self.namespace.status(self.name)

    def losses(self):
        self.namespace.wait(self.name, phase="Complete", seconds=600)
        assert read_metrics(self.workspace / "output", "step") == list(range(1, STEPS + 1))
        return read_metrics(self.workspace / "output")


@pytest.mark.timeout(1800)
def test_every_fault_ends_in_the_unbroken_runs_losses(namespace, cluster, s3, sources):
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3))
    expected = Run(namespace, sources, "unbroken").losses()

    run = Run(namespace, sources, stall_timeout="8s")
    after_more_steps(run.workspace, 0, 25)
    run.rank(1).kill()
    run.goes_on(1, 1, r"node-1 failed: rank 1, .*step \d+: killed by SIGKILL")
    run.rank(0).kill()
    run.goes_on(2, 2, "node-0 failed: rank 0, .* killed by SIGKILL")
    kill_while_saving(run.rank(0), run.workspace, run.attempt)
    run.goes_on(3, 3)
    run.rank(1).suspend()
    lost = run.goes_on(4, 4, "node-1 failed: rank 1, .* stopped by a signal")["lostSteps"]

    namespace.delete("Pod", run.pod(1)["metadata"]["name"])
    assert run.goes_on(5, 4, "deleted, evicted")["lostSteps"] == lost
    status = run.suspend()
    assert status["checkpoint"] == steps_done(run.workspace)
    assert status["lostSteps"] == lost
    namespace.patch("job", suspend=False)
    run.goes_on(5, 4)

    first, second = (run.pod(index)["spec"]["nodeName"] for index in (0, 1))
    assert first != second
    with frozen(cluster, first):  # the one that publishes
        run.goes_on(6, 4, "the node of node-0 does not answer")
    assert run.losses() == expected
    cluster.kubectl("wait", "--for=condition=Ready", "node", "--all", "--timeout=90s")
    summary = json.loads((run.workspace / "output/summary.json").read_text())
    status = namespace.status()
    assert summary["restarts"] == 6
    assert summary["lost_steps"] == status["lostSteps"]
    assert summary["goodput"] == pytest.approx(status["goodput"], abs=0.02)

    moved = Run(namespace, sources, "moved")
    after_more_steps(moved.workspace, 0, 25)
    step = moved.suspend()["checkpoint"]
    user = {"KUBECONFIG": namespace.user_kubeconfig()}
    shunter("resume", "moved", "--nodes", 1, env=user, check=True)
    losses = moved.losses()
    gap = max(abs(a - b) for a, b in zip(losses[step : step + 10], expected[step:], strict=False))
    print(f"from two nodes to one at step {step}: the next 10 losses are within {gap:.1e}")
    assert losses[:step] == expected[:step]
    assert gap < 1e-5
    assert json.loads((moved.workspace / "output/summary.json").read_text())["processes"] == 1


def test_running_out_of_memory_twice_ends_the_job(namespace, cluster, s3, sources):
    job = s3_job(sources, ARGS, nodes=1)
    job["spec"]["trainer"]["resourcesPerNode"] = {"limits": {"memory": "390Mi"}}
    namespace.apply(s3_secret(cluster, s3), job)
    status = eventually(lambda: (s := namespace.status()).get("phase") == "Failed" and s, 400)
    print(f"\n{status['message']}")
    assert status["reason"] == "FailedJobs"
    assert status["restarts"] == 1
    assert "it ran out of memory; raise its memory limit" in status["message"]


@pytest.mark.timeout(900)
def test_a_failed_job_goes_on_from_its_claim_and_a_deleted_one_from_s3(
    namespace, cluster, s3, sources
):
    namespace.apply(s3_secret(cluster, s3))
    mirror = {"checkpoints_to": f"s3://{BUCKET}/{namespace.name}", "credentials": "s3"}
    run = Run(namespace, sources, nodes=1, max_restarts="0", **mirror)
    after_more_steps(run.workspace, 0, 45)
    run.rank(0).kill()
    status = eventually(lambda: (s := namespace.status())["phase"] == "Failed" and s)
    command = f"shunter resume job -n {namespace.name}"
    assert status["message"].endswith(
        f"of step {status['checkpoint']}. To resume from it: {command}"
    )

    user = {"KUBECONFIG": str(namespace.user_kubeconfig())}
    with subprocess.Popen([BIN / "shunter", *command.split()[1:]], env=user) as follower:
        claim = eventually(
            lambda: (namespace.get("TrainJob", "job-r1") or {}).get("status", {}).get("claim")
        )
        after_more_steps(second := run.workspace / claim["folder"], 0, 45)
        namespace.patch("job-r1", suspend=True)
        eventually(lambda: not namespace.pods("node", "job-r1"))
        follower.terminate()
    history = read_metrics(second / "output")
    assert (
        history[: status["checkpoint"]]
        == read_metrics(run.workspace / "output")[: status["checkpoint"]]
    )
    for kind, name in (
        ("TrainJob", "job"),
        ("TrainJob", "job-r1"),
        ("PersistentVolumeClaim", "initializer-job"),
    ):
        namespace.delete(kind, name)
    eventually(lambda: not namespace.names("PersistentVolumeClaim"))

    third = Run(namespace, sources, "third", 1, resume_from=mirror["checkpoints_to"], **mirror)
    assert third.losses()[: len(history)] == history
    assert (
        f"checkpoint of step {len(history)}"
        in (third.workspace / "output/logs/rank-0.log").read_text()
    )
