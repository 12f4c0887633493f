import signal

import lupa
import pytest
import yaml

from shunter.api.version import VERSION
from shunter.training.catalogue import shipped_names
from shunter.training.hardware import EFA, NEURON
from tests.support.builders import runtime, shipped, step, train_job
from tests.support.cluster import NO_NODE, Namespace, Operator
from tests.support.commands import ROOT, TOOLS, eventually, run


def rendered(overlay):
    text = run(TOOLS / "kubectl", "kustomize", overlay, check=True).stdout
    return list(yaml.load_all(text, yaml.CSafeLoader))


def containers_in(value):
    if isinstance(value, dict):
        if "image" in value and "name" in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else []:
        yield from containers_in(item)


@pytest.mark.parametrize("overlay", ["default", "one-namespace"])
def test_an_overlay_reaches_every_image_and_each_container_has_limits(tmp_path, overlay):
    (tmp_path / "repository").symlink_to(ROOT)
    folder = ROOT / "manifests/overlays" / overlay
    images = yaml.safe_load((folder / "kustomization.yaml").read_text())["images"]
    assert {image["newTag"] for image in images} == {VERSION}
    assert all(
        image["name"].removeprefix("localhost/") in (ROOT / "docs/administration.md").read_text()
        for image in images
    )
    moved = [{"name": image["name"], "newName": "mirror/x", "newTag": "t"} for image in images]
    mine = {"resources": [f"repository/manifests/overlays/{overlay}"], "images": moved}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(mine))
    objects = [item for item in rendered(tmp_path) if item["kind"] != "CustomResourceDefinition"]
    containers = list(containers_in(objects))
    steps = (shipped(name).spec.template.spec.replicated_jobs for name in shipped_names())
    assert len(containers) == 1 + sum(map(len, steps))
    assert {c["image"] for c in containers} == {"mirror/x:t"}
    for resources in (container["resources"] for container in containers):
        assert resources["requests"].keys() == {"cpu", "memory"}
        assert resources["limits"].keys() - {"memory"} in (
            {"cpu"},
            {"nvidia.com/gpu"},
            {"cpu", NEURON, EFA},
        )
        assert "memory" in resources["limits"]


def test_who_may_do_what(namespace, cluster):
    def may(kubeconfig, *action):
        return (
            run(TOOLS / "kubectl", "--kubeconfig", kubeconfig, "auth", "can-i", *action).stdout
            == "yes\n"
        )

    editor, viewer = namespace.user_kubeconfig("edit"), namespace.user_kubeconfig("view")
    assert may(editor, "create", "trainjobs")
    assert may(viewer, "list", "trainjobs")
    assert may(viewer, "list", "clustertrainingruntimes")
    assert not may(viewer, "create", "trainjobs")
    assert not may(editor, "update", "trainjobs", "--subresource=status")
    assert not may(cluster.kubeconfig_of("kubeflow-system", "shunter-operator"), "get", "secrets")


def test_one_namespace_mode_needs_no_right_in_any_other(namespace, cluster, operator, tmp_path):
    namespace.kubectl("create", "serviceaccount", "own")
    account = f"--serviceaccount={namespace.name}:own"
    namespace.kubectl("create", "rolebinding", "own", "--clusterrole=shunter-operator", account)
    kubeconfig, other = cluster.kubeconfig_of(namespace.name, "own"), Namespace(cluster)
    with operator.down():
        own = Operator(kubeconfig, tmp_path / "log", "--namespace", namespace.name).start()
        try:
            for each in (other, namespace):
                each.apply(runtime(step("node", pod=NO_NODE)), train_job())
            namespace.finish("node")
            namespace.wait(phase="Complete")
            assert other.status() == {}
            other.delete("TrainJob", "job")
        finally:
            own.stop()


def test_it_serves_several_namespaces_and_no_other(namespace, cluster, operator, tmp_path):
    served, other = [namespace, Namespace(cluster)], Namespace(cluster)
    kubeconfig = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
    with operator.down():
        own = Operator(kubeconfig, tmp_path / "log", *(f"-n{each.name}" for each in served)).start()
        try:
            for each in (other, *served):
                each.apply(runtime(step("node", pod=NO_NODE)), train_job())
            for each in served:
                each.finish("node")
                each.wait(phase="Complete")
            assert other.status() == {}
            other.delete("TrainJob", "job")
        finally:
            own.stop()


@pytest.mark.parametrize(
    "ending",
    # A leader that is killed holds its Lease for another 15 seconds.
    [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.acceptance)],
)
def test_a_standby_takes_over_from_the_leader(namespace, cluster, operator, tmp_path, ending):
    kubeconfig = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
    cluster.kubectl("delete", "lease", "shunter-operator", "-n", "kubeflow-system", check=False)
    replicas = [
        Operator(kubeconfig, tmp_path / n, "--lease-namespace=kubeflow-system") for n in "ab"
    ]
    first, second = replicas
    with operator.down():
        try:
            first.start()
            second.start(until="waiting")
            namespace.apply(runtime(step("node", pod=NO_NODE)), train_job())
            (pod,) = eventually(lambda: namespace.pods("node"))
            assert "leading" not in second.log.read_text()
            first.process.send_signal(ending)
            assert first.process.wait(30) == (0 if ending == signal.SIGTERM else -ending)
            namespace.finish("node")
            namespace.wait(phase="Complete")
            assert namespace.names("Pod") == [pod["metadata"]["name"]]
        finally:
            for replica in filter(lambda replica: replica.process, replicas):
                replica.stop()


def test_the_one_namespace_overlay_applies_and_binds_no_cluster_wide_write(cluster):
    overlay = ROOT / "manifests/overlays/one-namespace"
    cluster.kubectl("create", "namespace", "training")
    cluster.kubectl("apply", "--server-side", "--dry-run=server", "-k", overlay)
    objects = {(item["kind"], item["metadata"]["name"]): item for item in rendered(overlay)}
    roles = [
        o["roleRef"]["name"] for (kind, _), o in objects.items() if kind == "ClusterRoleBinding"
    ]
    rules = [rule for role in roles for rule in objects["ClusterRole", role]["rules"]]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}
    assert (
        "--namespace=$(POD_NAMESPACE)"
        in next(containers_in(objects["Deployment", "shunter-operator"]))["args"]
    )


def test_the_network_policies_are_valid(namespace):
    for path in (ROOT / "manifests/extras").glob("network-*.yaml"):
        namespace.kubectl("apply", "-f", path)
    assert len(namespace.kubectl("get", "networkpolicies", "-o", "name").stdout.split()) == 4


@pytest.mark.parametrize(
    ("condition", "health"),
    [
        (None, "Progressing"),
        ("Complete", "Healthy"),
        ("Failed", "Degraded"),
        ("Suspended", "Suspended"),
    ],
)
def test_argo_cd_health(condition, health):
    (script,) = yaml.safe_load((ROOT / "manifests/extras/argocd-health.yaml").read_text())[
        "data"
    ].values()
    lua = lupa.LuaRuntime()
    job = {"status": {"conditions": [{"type": condition, "status": "True"}]}} if condition else {}
    lua.globals().obj = lua.table_from(job, recursive=True)
    assert lua.execute(script)["status"] == health
