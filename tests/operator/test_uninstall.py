"""`kubectl delete -k` on an overlay removes the operator, and nobody's jobs or results."""

import pytest
import yaml

from tests.support.builders import claim, train_job
from tests.support.cluster import running_cluster
from tests.support.commands import ROOT, TOOLS, run

OVERLAYS = sorted((ROOT / "manifests/overlays").iterdir())
# Deleting one of these deletes nothing of a job's with it.
HARMLESS = {
    *("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"),
    *("Deployment", "Service", "ConfigMap", "Secret", "ClusterTrainingRuntime"),
}


@pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.name)
def test_an_overlay_holds_no_crd_and_no_namespace(overlay):
    text = run(TOOLS / "kubectl", "kustomize", overlay, check=True).stdout
    assert {item["kind"] for item in yaml.load_all(text, yaml.CSafeLoader)} <= HARMLESS


@pytest.mark.acceptance
def test_jobs_and_pvcs_outlive_the_deletion_of_an_overlay():
    """On a cluster of its own, installed as the docs say."""
    with running_cluster() as cluster:
        cluster.kubectl("apply", "--server-side", "-k", ROOT / "manifests/crds")
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        cluster.kubectl("create", "namespace", "training")
        objects = yaml.safe_dump_all([train_job(runtime="finetune"), claim("results")])
        for name, namespace in [("default", "kubeflow-system"), ("one-namespace", "training")]:
            overlay = ROOT / "manifests/overlays" / name
            cluster.kubectl("apply", "--server-side", "-k", overlay)
            cluster.kubectl("get", "-n", namespace, "deployment/shunter-operator")
            cluster.kubectl("get", "clustertrainingruntime/finetune")
            cluster.kubectl("apply", "-n", namespace, "-f-", input=objects)
            cluster.kubectl("delete", "-k", overlay)
            assert not cluster.kubectl("get", "deployments", "-n", namespace, "-oname").stdout
            kept = ["trainjob/job", "pvc/results", f"namespace/{namespace}"]
            found = cluster.kubectl("get", "-n", namespace, *kept, "-oyaml").stdout
            assert "deletionTimestamp" not in found
