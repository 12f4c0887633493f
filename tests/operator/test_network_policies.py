"""The shipped NetworkPolicies, evaluated for the planned pods in a namespace that denies all else.

The test cluster's network enforces no policy, so this follows the API's rules itself.
"""

from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network

import pytest
import yaml

from shunter.api.names import Role
from shunter.backends.kubernetes import helper_pod
from tests.support.builders import planned, train_job
from tests.support.commands import ROOT


@dataclass
class Endpoint:
    namespace: str | None
    """None outside the cluster."""
    labels: dict = field(default_factory=dict)
    ip: str = "192.0.2.1"
    ports: dict = field(default_factory=dict)


def documents(path):
    return list(yaml.safe_load_all((ROOT / "manifests" / path).read_text()))


POLICIES = {
    "team": documents("extras/network-policies-jobs.yaml"),
    "kubeflow-system": documents("extras/network-policy-operator.yaml"),
}
OUTSIDE, DNS, NEIGHBOUR = Endpoint(None), Endpoint("kube-system"), Endpoint("team", {"app": "db"})
NEEDED = [
    (DNS, 53, "UDP"),
    (DNS, 53, "TCP"),
    (Endpoint("openshift-dns"), 5353, "UDP"),
    (OUTSIDE, 443, "TCP"),
    (Endpoint("minio"), 9000, "TCP"),
    (Endpoint("mlflow"), 5000, "TCP"),
    (Endpoint(None, ip="169.254.170.23"), 80, "TCP"),
]


def selects(selector, labels):
    tests = {
        "Exists": lambda rule: rule["key"] in labels,
        "In": lambda rule: labels.get(rule["key"]) in rule["values"],
    }
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        tests[rule["operator"]](rule) for rule in selector.get("matchExpressions", [])
    )


def is_peer(peer, other, namespace):
    if "ipBlock" in peer:
        return ip_address(other.ip) in ip_network(peer["ipBlock"]["cidr"])
    assert not peer.get("namespaceSelector")
    there = other.namespace if "namespaceSelector" in peer else other.namespace == namespace
    return there and selects(peer.get("podSelector", {}), other.labels)


def reaches(source, target, port, protocol="TCP"):
    def is_port(entry):
        return (target.ports.get(entry["port"], entry["port"]), entry["protocol"]) == (
            port,
            protocol,
        )

    def lets(own, other, direction, peers):
        return own.namespace not in POLICIES or any(
            (not rule.get("ports") or any(map(is_port, rule["ports"])))
            and (not rule.get(peers) or any(is_peer(p, other, own.namespace) for p in rule[peers]))
            for policy in (document["spec"] for document in POLICIES[own.namespace])
            if direction in policy["policyTypes"] and selects(policy["podSelector"], own.labels)
            for rule in policy.get(direction.lower(), [])
        )

    return lets(source, target, "Egress", "to") and lets(target, source, "Ingress", "from")


@pytest.fixture(scope="module")
def operator_pod():
    deployment = next(d for d in documents("base/operator.yaml") if d["kind"] == "Deployment")
    template = deployment["spec"]["template"]
    ports = {p["name"]: p["containerPort"] for p in template["spec"]["containers"][0]["ports"]}
    return Endpoint("kubeflow-system", template["metadata"]["labels"], ports=ports)


def plan_of(runtime):
    exports = {} if runtime == "torch-distributed" else {"shunter/export-to": "s3://bucket/a"}
    return planned(train_job(runtime=runtime, annotations=exports))


@pytest.mark.parametrize("runtime", ["finetune", "pretrain", "torch-distributed"])
def test_each_step_reaches_what_it_needs_and_no_neighbour(runtime, operator_pod):
    for step in plan_of(runtime).steps:
        pod = Endpoint("team", step.jobs[0]["spec"]["template"]["metadata"]["labels"])
        for needed in [*NEEDED, (operator_pod, 10443), (pod, 29500), (pod, 41234)]:
            assert reaches(pod, *needed), (step.name, needed)
        assert not reaches(pod, Endpoint("shop"), 5432)
        assert not reaches(pod, OUTSIDE, 80)
        assert not reaches(NEIGHBOUR, pod, 29500)
        assert not reaches(Endpoint("other", pod.labels), pod, 29500)
    assert not reaches(NEIGHBOUR, OUTSIDE, 443)


def test_the_helper_pod_of_an_export_reaches_its_destination(namespace, monkeypatch):
    monkeypatch.setattr(helper_pod, "_wait_for_start", lambda *_: None)
    template = plan_of("finetune").step(Role.EXPORTER).jobs[0]["spec"]["template"]
    with helper_pod.running_helper_pod(
        namespace.cluster.api, namespace.path("Pod"), template
    ) as path:
        labels = namespace.cluster.api.find(path)["metadata"].get("labels", {})
    for needed in NEEDED:
        assert reaches(Endpoint("team", labels), *needed), needed


def test_the_operator_reaches_the_api_server(operator_pod):
    for needed in [(DNS, 53, "UDP"), (OUTSIDE, 443), (OUTSIDE, 6443)]:
        assert reaches(operator_pod, *needed)
    assert not reaches(Endpoint("shop"), operator_pod, 10443)
