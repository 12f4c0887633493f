"""The chart gives what kustomize gives, and each of its values reaches its place."""

import pytest
import yaml

from shunter.api.version import VERSION
from tests.support.commands import ROOT, TOOLS, run
from tests.support.helm import CHART, PLACE, by_name, helm, templated

EVERYTHING = {
    "images": {"registry": "example.com/ml/", "tag": "t", "pullSecrets": ["key"], "cpuOnly": True},
    "operator": {
        "replicas": 3,
        "resources": {"limits": {"memory": "2Gi"}},
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "system-cluster-critical",
        "disruptionBudget": True,
    },
    "namespaces": ["default", "kube-public"],
    "runtimes": ["finetune", "jax-.*"],
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicies": {"operator": True, "jobNamespaces": ["default"]},
}


def kustomized(overlay):
    directory = ROOT / "manifests/overlays" / overlay
    return by_name(run(TOOLS / "kubectl", "kustomize", directory, check=True).stdout)


def test_the_defaults_equal_the_default_overlay():
    assert templated() == kustomized("default")


def test_one_namespace_equals_that_overlay():
    ours, theirs = templated("training", namespaces=["training"]), kustomized("one-namespace")
    text = yaml.dump(theirs.pop(key := ("Deployment", "training", "shunter-operator")))
    assert ours.pop(key) == yaml.safe_load(
        text.replace("--namespace=$(POD_NAMESPACE)", "--namespace=training")
    )
    # kustomize does not know that a ClusterTrainingRuntime has no namespace.
    for objects in (ours, theirs):
        for item in objects.values():
            if item["kind"] == "ClusterTrainingRuntime":
                item["metadata"].pop("namespace", None)
    assert {(k, n): o for (k, _, n), o in ours.items()} == {
        (k, n): o for (k, _, n), o in theirs.items()
    }


def test_it_has_this_version_and_these_crds():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == VERSION
    crds = run(TOOLS / "kubectl", "kustomize", ROOT / "manifests/crds", check=True).stdout
    wanted = {key: crd["spec"] for key, crd in by_name(crds).items() if key[0] != "Namespace"}
    assert {
        k: crd["spec"] for k, crd in by_name(helm("show", "crds", CHART).stdout).items()
    } == wanted


def test_every_value_reaches_its_place(cluster):
    objects = templated(**EVERYTHING)
    names = {
        kind: sorted((str(p), n) for k, p, n in objects if k == kind) for kind, _, _ in objects
    }
    assert [name for _, name in names["ClusterTrainingRuntime"]] == ["finetune", "jax-distributed"]
    assert {"default", "kube-public"} <= {place for place, _ in names["RoleBinding"]}
    assert ("None", "shunter-operator") not in names["ClusterRoleBinding"]
    assert {place for place, _ in names["NetworkPolicy"]} == {"default", PLACE}
    assert {"PodMonitor", "PrometheusRule", "PodDisruptionBudget"} <= names.keys()

    pod = objects["Deployment", PLACE, "shunter-operator"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["image"] == "example.com/ml/shunter-operator:t"
    assert container["resources"]["limits"] == {"cpu": 1, "memory": "2Gi"}
    assert container["args"][-2:] == ["--namespace=default", "--namespace=kube-public"]
    for key in ("nodeSelector", "tolerations", "priorityClassName"):
        assert pod[key] == EVERYTHING["operator"][key]
    runtime = yaml.dump(objects["ClusterTrainingRuntime", None, "finetune"])
    assert "localhost" not in runtime
    assert runtime.count("- name: key") == runtime.count("image: example.com/ml/shunter-") == 5

    known = [item for item in objects.values() if "monitoring.coreos.com" not in item["apiVersion"]]
    flags = ["--server-side", "--force-conflicts", "--dry-run=server", "-f-"]
    cluster.kubectl("apply", *flags, input=yaml.safe_dump_all(known))


@pytest.mark.parametrize("values", [{"namespace": ["a"]}, {"operator": {"replicas": "two"}}])
def test_the_schema_refuses_a_wrong_value(values):
    assert "schema" in helm("template", CHART, values=values, check=False).stderr


def test_the_workflows_pass_actionlint():
    run(TOOLS / "actionlint", *(ROOT / ".github/workflows").iterdir(), cwd=ROOT, check=True)
