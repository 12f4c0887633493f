"""A job on three real nodes loses one, goes on with two, and gets the third back."""

import pytest

from shunter.api.names import STEP_LABEL
from tests.support.builders import pod_patch
from tests.support.cluster import Namespace, running_cluster
from tests.support.cluster_finetune import s3_job, s3_secret, upload
from tests.support.commands import eventually, read_metrics
from tests.support.faults import after_more_steps, steps_done
from tests.support.helm import install
from tests.support.tiny import save_rows

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1200)]
ARGS = ["max_steps=100000", "global_batch_size=6", "optimizer.lr=1e-3"]
APART = {
    "labelSelector": {"matchLabels": {STEP_LABEL: "node"}},
    "topologyKey": "kubernetes.io/hostname",
}


def started(cluster, s3, sources, **annotations):
    (namespace := Namespace(cluster)).restrict()
    job = s3_job(sources, ARGS, nodes=3)
    job["metadata"]["annotations"] = annotations
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}
    job["spec"]["runtimePatches"] = [pod_patch("node", affinity=affinity)]
    namespace.apply(s3_secret(cluster, s3), job)
    namespace.wait(phase="Training", seconds=300)
    return namespace, namespace.volume("initializer-job")


def stopped(namespace, workspace):
    namespace.patch("job", suspend=True)
    eventually(lambda: not namespace.pods("node"))
    return read_metrics(workspace / "output")


def test_from_three_nodes_to_two_and_back(s3, tiny_model, tmp_path):
    with running_cluster(NODES=3) as cluster:
        cluster.require_nodes()
        install(
            cluster, operator={"replicas": 1, "nodeSelector": {"kubernetes.io/hostname": "node1"}}
        )
        sources = upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl"))
        namespace, workspace = started(cluster, s3, sources, **{"shunter/min-nodes": "2"})
        after_more_steps(workspace, 0, 15)

        cluster.kubectl("drain", "node3", "--force", "--delete-emptydir-data")
        namespace.wait(restarts=2, seconds=180)
        shrunk_at = steps_done(workspace)
        after_more_steps(workspace, 2, 15)
        assert len(namespace.live_pods("node")) == namespace.status()["size"]["nodes"] == 2

        cluster.kubectl("uncordon", "node3")
        namespace.wait(restarts=3, seconds=180)
        eventually((workspace / "checkpoints/attempts/3/start.json").exists, 240)
        grown_at = steps_done(workspace)
        after_more_steps(workspace, 3, 15)
        assert (len(namespace.live_pods("node")), namespace.pods("spare")) == (3, [])
        losses, status = stopped(namespace, workspace), namespace.status()
        print(*(f"\n{each['message']}" for each in status["restartLog"]))
        assert (status["countedRestarts"], status["lostSteps"]) == (0, 0)

        namespace, workspace = started(cluster, s3, sources)
        eventually(lambda: steps_done(workspace) >= len(losses), 400)
        expected = stopped(namespace, workspace)
        assert losses[:shrunk_at] == expected[:shrunk_at]
        for step in (shrunk_at, grown_at):
            gap = max(abs(losses[n] - expected[n]) for n in range(step, step + 10))
            print(f"After step {step}, the next 10 losses are within {gap:.1e}")
            assert gap < 1e-5
