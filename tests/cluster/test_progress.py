"""Real pods report, with the kubelet's token and the namespace's CA."""

import re

import pytest
import yaml

from shunter.backends.kubernetes.backend import KubernetesBackend
from tests.support.builders import runtime, step, train_job
from tests.support.cluster_finetune import ARGS, s3_job, s3_secret, upload
from tests.support.commands import ROOT, eventually
from tests.support.tiny import save_rows

OFFICIAL = """
from kubeflow.trainer import update_trainjob_status
import time
for _ in range(30):  # a replica is ready a moment before it listens
    if update_trainjob_status(40, 90, {"loss": 0.31}):
        break
    time.sleep(1)
"""


def report_with_the_official_sdk(namespace):
    container = {
        "image": "localhost/shunter-trainer-cpu:0.1.0",
        "command": ["python", "-c", OFFICIAL],
        "env": [{"name": "HTTPS_PROXY", "value": "http://127.0.0.1:9"}],
    }
    namespace.apply(runtime(step("node", container=container)), train_job())
    namespace.wait(phase="Complete", seconds=300)
    reported = eventually(lambda: namespace.status().get("trainerStatus"))
    assert reported["progressPercentage"] == 40
    assert reported["metrics"] == [{"name": "loss", "value": "0.31"}]


def test_the_official_sdk_reports_past_a_proxy(namespace):
    report_with_the_official_sdk(namespace)


@pytest.mark.acceptance
def test_the_one_namespace_deployment_takes_reports_through_its_service(namespace, operator):
    overlay = namespace.cluster.kubectl("kustomize", ROOT / "manifests/overlays/one-namespace")
    text = re.sub(r"(?m)namespace: training$", f"namespace: {namespace.name}", overlay.stdout)
    # The cluster-wide ones are there already, and bound to the other tests' operator.
    own = [item for item in yaml.safe_load_all(text) if "namespace" in item["metadata"]]
    namespace.restrict()
    with operator.down():
        try:
            namespace.apply(*own)
            namespace.kubectl("rollout", "status", "deployment/shunter-operator", "--timeout=200s")
            label = "pod-security.kubernetes.io/enforce-"
            namespace.cluster.kubectl("label", "namespace", namespace.name, label)
            report_with_the_official_sdk(namespace)
        finally:
            namespace.kubectl("delete", "deployment/shunter-operator", "--cascade=foreground")


@pytest.mark.acceptance
def test_two_nodes_of_our_loop_report(namespace, cluster, s3, tiny_model, tmp_path):
    sources = upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl"))
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3), s3_job(sources, ARGS, nodes=2))
    namespace.wait(phase="Complete", seconds=500)
    eventually(lambda: namespace.status()["trainerStatus"]["progressPercentage"] == 100)
    backend = KubernetesBackend(cluster.api, namespace.name)
    history = backend.history(backend.get("job"))
    assert [x for x, _ in history.series["loss"].points] == list(range(1, 11))
    assert {"node-0/memory", "node-1/memory"} <= history.series.keys()
    assert [span.cached for span in history.spans if span.step == "prepare"] == [False]
