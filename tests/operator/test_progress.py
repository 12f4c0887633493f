"""The endpoint, on a real API server. Pods stay unscheduled, and a test reports in their stead."""

import json
import socket
import ssl
from http.client import HTTPSConnection

import pytest

from shunter.backends.base import StoredJob
from shunter.backends.kubernetes.backend import KubernetesBackend
from shunter.backends.kubernetes.connection import Connection
from shunter.protocol.progress import CA_CONFIG_MAP, CA_KEY, audience, route
from tests.support.builders import chain, runtime, step, train_job
from tests.support.cluster import GATEWAY, NO_NODE, Namespace, Operator, free_port
from tests.support.commands import eventually


def progress(percent, seconds=None, **metrics):
    listed = [{"name": name, "value": str(value)} for name, value in metrics.items()]
    fields = {"progressPercentage": percent, "estimatedRemainingSeconds": seconds}
    time = "2026-01-01T12:00:00.123456+02:00"
    return {"trainerStatus": {"lastUpdatedTime": time, "metrics": listed, **fields}}


class Trainer:
    def __init__(self, namespace, port, name="job"):
        self.namespace, self.port, self.name = namespace, port, name
        namespace.apply(runtime(step("node", pod=NO_NODE)), train_job(name))
        uid = namespace.get("TrainJob", name)["metadata"]["uid"]
        (self.pod,) = eventually(
            lambda: namespace.list("Pod", f"jobset.sigs.k8s.io/jobset-uid={uid}")
        )
        namespace.wait(name, phase="Training")
        self.token = self.token_for(audience(namespace.name, name))
        self.authority = namespace.get("ConfigMap", CA_CONFIG_MAP)["data"][CA_KEY]

    def token_for(self, wanted, bound=True):
        pod = {"apiVersion": "v1", "kind": "Pod", "name": self.pod["metadata"]["name"]}
        spec = {"audiences": [wanted], "boundObjectRef": pod if bound else None}
        path = self.namespace.path("ServiceAccount", "default") + "/token"
        return self.namespace.cluster.api.request("POST", path, {"spec": spec})["status"]["token"]

    def post(self, body, token=None, port=None, path=None):
        context = ssl.create_default_context(cadata=self.authority)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        plain = socket.create_connection(("127.0.0.1", port or self.port))
        connection = HTTPSConnection(GATEWAY)
        connection.sock = context.wrap_socket(plain, server_hostname=GATEWAY)
        token = self.token if token is None else token
        connection.request(
            "POST",
            path or route(self.namespace.name, self.name),
            json.dumps(body) if isinstance(body, dict) else body,
            {"Authorization": f"Bearer {token}"} if token else {},
        )
        with connection.sock, connection.getresponse() as response:
            return response.status, json.load(response)

    def shown(self, percent):
        def status():
            found = self.namespace.status(self.name)
            return found.get("trainerStatus", {}).get("progressPercentage") == percent and found

        return eventually(status, 30)


def history_of(namespace, api=None):
    backend = KubernetesBackend(api or namespace.cluster.api, namespace.name)
    return backend.history(StoredJob(namespace.get("TrainJob", "job")))


@pytest.fixture
def trainer(namespace, operator):
    return Trainer(namespace, operator.progress_port)


def test_a_report_is_echoed_shown_by_kubectl_and_kept_for_a_viewer(namespace, trainer):
    body = progress(40, 3900, step=4, loss=0.31, **{"<b>note</b>": "\x1b[2J 007"})
    assert trainer.post(body) == (200, body)
    reported = trainer.shown(40)["trainerStatus"]
    assert reported == body["trainerStatus"] | {"lastUpdatedTime": "2026-01-01T10:00:00Z"}
    head, row = namespace.kubectl("get", "trainjobs").stdout.splitlines()
    assert " ".join(head.split()).endswith("PHASE REASON PROGRESS LOSS TIME LEFT RESTARTS AGE")
    assert row.split()[4:8] == ["40", "0.31", "1h5m", "0"]

    viewer = Connection(str(namespace.user_kubeconfig("view")))
    series = history_of(namespace, viewer).series
    assert {name: curve.points for name, curve in series.items()} == {"loss": [(4, 0.31)]}
    namespace.finish("node")
    assert "timeLeft" not in namespace.wait(phase="Complete")
    namespace.delete("TrainJob", "job")
    eventually(lambda: not namespace.get("ConfigMap", "job-history"))


def test_what_is_refused(namespace, cluster, operator, trainer):
    own = audience(namespace.name, "job")
    other = Trainer(namespace, operator.progress_port, "other")
    abroad = Trainer(Namespace(cluster), operator.progress_port)
    header, _, signature = other.token.split(".")
    tokens = {
        "none": "",
        "nonsense": "a.b.c",
        "altered": f"{header}.{trainer.token.split('.')[1]}.{signature}",
        "another job's": other.token,
        "another job's pod, with our audience": other.token_for(own),
        "another namespace's, with our audience": abroad.token_for(own),
        "bound to no pod": trainer.token_for(own, bound=False),
    }
    answers = {case: trainer.post(progress(1), token)[1]["code"] for case, token in tokens.items()}
    assert answers == dict.fromkeys(tokens, 403)
    abroad.namespace.delete("TrainJob", "job")

    large = json.dumps({"padding": "x" * 65_536}).encode()
    for body in (large, iter([large])):  # with a length, and in chunks
        assert trainer.post(body)[1]["reason"] == "RequestEntityTooLarge"
    for body in (progress(101), progress(1, loss="x" * 65), {"trainerStatus": {}}, "[" * 60_000):
        assert trainer.post(body)[0] == 422
    assert trainer.post({}, path="/healthz")[0] == 404
    gone = route(namespace.name, "gone")
    assert (
        trainer.post({}, trainer.token_for(audience(namespace.name, "gone")), path=gone)[0] == 404
    )
    assert trainer.post({}) == (200, {})
    assert "trainerStatus" not in namespace.status()
    assert not namespace.get("ConfigMap", "job-history")


def test_a_pod_of_an_earlier_job_of_the_same_name_is_refused(namespace, operator, trainer):
    path = namespace.path("Pod", trainer.pod["metadata"]["name"])
    namespace.cluster.api.request("PATCH", path, {"metadata": {"finalizers": ["test/hold"]}})
    namespace.delete("TrainJob", "job")
    namespace.apply(train_job())
    assert namespace.cluster.api.find(path)
    assert trainer.post(progress(1))[0] == 403
    namespace.cluster.api.request("PATCH", path, {"metadata": {"finalizers": None}})


def test_a_burst_takes_few_writes_and_loses_nothing(namespace, trainer):
    versions = set()
    for number in range(1, 61):
        assert trainer.post(progress(number, step=number, loss=1 / number))[0] == 200
        versions.add(namespace.get("TrainJob", "job")["metadata"]["resourceVersion"])
    costs = {"checkpoint": 50, "lostSteps": 3, "goodput": 0.9}
    extras = {"version": 1, "costs": costs, "checkpoints": [[50, 1e9]]}
    trainer.post(progress(61) | {"shunter": extras})
    assert trainer.shown(61).items() >= costs.items()
    assert len(versions) < 15
    history = history_of(namespace)
    assert [x for x, _ in history.series["loss"].points] == list(range(1, 61))
    assert [(mark.kind, mark.step) for mark in history.marks] == [("checkpoint", 50)]


@pytest.mark.acceptance
def test_a_second_replica_answers_with_the_same_ca_and_writes_what_waits_as_it_stops(
    namespace, cluster, trainer, tmp_path
):
    # It serves a namespace without jobs, so that it does not race the leader.
    port, kubeconfig = free_port(), cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
    flags = [f"--progress-url=https://{GATEWAY}:{port}", "--namespace=kubeflow-system"]
    second = Operator(kubeconfig, tmp_path / "log", *flags).start()
    try:
        for number, through in enumerate([trainer.port, port, port], 1):
            assert trainer.post(progress(number, step=number, loss=1), port=through)[0] == 200
        second.process.terminate()
        assert second.process.wait(30) == 0
    finally:
        second.stop()
    trainer.shown(3)
    eventually(lambda: len(history_of(namespace).series["loss"].points) == 3)


def test_a_config_map_of_the_users_is_left_alone(namespace, trainer):
    namespace.kubectl("create", "configmap", "job-history", "--from-literal=history=mine")
    trainer.post(progress(5, loss=1))
    trainer.shown(5)
    assert namespace.get("ConfigMap", "job-history")["data"] == {"history": "mine"}
    assert history_of(namespace).series == {}


def test_a_job_that_never_reports_has_a_timeline_that_outlives_its_pods(namespace):
    steps = runtime(*chain(pod=NO_NODE), ttlSecondsAfterFinished=0)
    namespace.apply(steps, train_job(annotations={"shunter/max-restarts": "1"}))
    cached = json.dumps({"shunter_report": 1, "activity": "taking its work from the cache"})
    namespace.finish("dataset-initializer", message=cached)
    namespace.finish("model-initializer")
    namespace.finish("node", code=1, message="it broke")
    namespace.wait(restarts=1, phase="Training")
    namespace.finish("node")
    namespace.wait(phase="Complete")
    eventually(lambda: not namespace.names("Job"))
    history = history_of(namespace)
    assert sorted((s.step, s.attempt, s.outcome, s.cached) for s in history.spans) == [
        ("dataset-initializer", 0, "succeeded", True),
        ("model-initializer", 0, "succeeded", None),
        ("node", 0, "failed", None),
        ("node", 1, "succeeded", None),
    ]
    assert [(mark.kind, "it broke" in mark.text) for mark in history.marks] == [("restart", True)]
    assert not namespace.get("ConfigMap", "job-history")
