"""Watches that lose events, between the real operator and the real API server."""

import pytest

from tests.chaos.ground import Replica
from tests.chaos.proxy import Proxy
from tests.support.builders import train_job
from tests.support.cluster import Namespace, Operator
from tests.support.commands import eventually


@pytest.fixture
def watched(cluster, tmp_path):
    namespace = Namespace(cluster)
    namespace.apply(train_job("kept", "absent"), train_job("deleted", "absent"))
    with Proxy(cluster.kubeconfig_of("kubeflow-system", "shunter-operator")) as proxy:
        operator = Replica(proxy.kubeconfig, tmp_path / "log", "-n", namespace.name).start()
        try:
            yield namespace, proxy, operator
        finally:
            operator.stop()


@pytest.mark.parametrize(("ending", "lists"), [(Proxy.expire, 2), (Proxy.cut, 1)])
def test_watches_are_filtered_and_lose_no_event(watched, ending, lists):
    def known():
        return {sample.labels.get("trainjob") for sample in operator.samples()} - {None}

    namespace, proxy, operator = watched
    proxy.await_watches()
    selectors = {watch.path.rpartition("/")[2]: watch.labels for watch in proxy.watches}
    assert selectors["persistentvolumeclaims"] == selectors["pods"] == "shunter/trainjob"
    assert "events" not in selectors
    namespace.wait("deleted", reason="WaitingForRuntime")  # or that write would find it gone
    proxy.silence()
    namespace.delete("TrainJob", "deleted")
    namespace.apply(train_job("new", "absent"))
    assert known() == {"kept", "deleted"}
    ending(proxy)
    eventually(lambda: known() == {"kept", "new"}, 60)
    assert proxy.lists[namespace.path("TrainJob")] == lists


@pytest.mark.acceptance
def test_an_operator_that_may_list_and_not_watch_stops_and_says_so(cluster, tmp_path):
    namespace = Namespace(cluster)
    rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]}]
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "rules": rules}
    namespace.apply(role | {"metadata": {"name": namespace.name}})
    grant = [f"--clusterrole={namespace.name}", f"--serviceaccount={namespace.name}:default"]
    cluster.kubectl("create", "clusterrolebinding", namespace.name, *grant)
    account = cluster.kubeconfig_of(namespace.name, "default")
    operator = Operator(account, tmp_path / "log", "-n", namespace.name).start()
    try:
        assert operator.process.wait(180) == 1
    finally:
        operator.stop()
    assert "cannot watch resource" in operator.log.read_text().splitlines()[-1]


def test_sigterm_frees_the_lease_and_leaves_no_finalizer_or_annotation(cluster, tmp_path):
    namespace = Namespace(cluster)
    namespace.apply(train_job("job", "absent"))
    before = namespace.get("TrainJob", "job")["metadata"]["annotations"]
    flags = ["-n", namespace.name, "--lease-namespace", namespace.name]
    operator = Operator(cluster.kubeconfig, tmp_path / "log", *flags).start()
    namespace.wait(reason="WaitingForRuntime")
    operator.process.terminate()
    assert operator.process.wait(60) == 0
    assert namespace.get("Lease", "shunter-operator")["spec"] == {}
    metadata = namespace.get("TrainJob", "job")["metadata"]
    assert metadata["annotations"] == before
    assert metadata.get("finalizers") is None
