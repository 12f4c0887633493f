"""A real Prometheus finds and scrapes the real operator, with the files that are shipped."""

import contextlib
import json
import re
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.chaos.ground import Replica, own_control_plane
from tests.chaos.proxy import Proxy
from tests.support.builders import runtime, step, train_job
from tests.support.cluster import NO_NODE, Namespace, free_port
from tests.support.commands import ROOT, TOOLS, eventually
from tests.support.pods import report

pytestmark = pytest.mark.acceptance
FOLDER = ROOT / "manifests/monitoring"
GROUPS = yaml.safe_load((FOLDER / "rules.yaml").read_text())["spec"]["groups"]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PROGRESS = {
    "progressPercentage": 40,
    "estimatedRemainingSeconds": 600,
    "lastUpdatedTime": "2020-01-01T00:00:00Z",
    "metrics": [{"name": "loss", "value": "1.5"}, {"name": "tokens_per_second", "value": "900"}],
}


class Prometheus:
    def __init__(self, port):
        self._port = port

    def ask(self, path, **query):
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return json.load(answer)["data"]

    def values(self, query):
        with contextlib.suppress(OSError):
            results = self.ask("query", query=query)["result"]
            return [result["value"][1] for result in results if result["value"][1] != "NaN"]
        return []

    def firing(self):
        alerts = (alert for alert in self.ask("alerts")["alerts"] if alert["state"] == "firing")
        return {(a["labels"]["alertname"], a["labels"].get("trainjob")) for a in alerts}


@contextlib.contextmanager
def running_prometheus(cluster, folder):
    """Only its clocks differ from what is shipped: it scrapes each second, and no rule waits."""
    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    (discovery,) = config["scrape_configs"][0]["kubernetes_sd_configs"]
    discovery["kubeconfig_file"] = str(cluster.kubeconfig)
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    groups = [g | {"rules": [rule | {"for": "0s"} for rule in g["rules"]]} for g in GROUPS]
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"rule_files": ["rules.yaml"]}))
    port = free_port()
    command = [TOOLS / "prometheus", "--config.file=config.yaml", "--log.level=warn"]
    with subprocess.Popen(
        [*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder
    ) as server:
        try:
            yield Prometheus(port)
        finally:
            server.kill()


def stand_for(cluster, operator):
    """A pod of the shipped Deployment, whose address is the operator's on loopback."""
    documents = yaml.safe_load_all((ROOT / "manifests/base/operator.yaml").read_text())
    pod = next(d for d in documents if d["kind"] == "Deployment")["spec"]["template"]
    monitor = yaml.safe_load((FOLDER / "pod-monitor.yaml").read_text())["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ports = pod["spec"]["containers"][0]["ports"]
    scraped = next(p for p in ports if p["name"] == monitor["podMetricsEndpoints"][0]["port"])
    scraped["containerPort"], pod["metadata"]["name"] = operator.port, "operator"
    path = "/api/v1/namespaces/kubeflow-system/pods"
    cluster.api.request("POST", path, pod)
    address = {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
    cluster.api.request("PATCH", f"{path}/operator/status", {"status": address})


def as_grafana_sends(query):
    return re.sub(r"\$(namespace|trainjob)", ".*", query).replace("$__rate_interval", "5m")


def run_jobs(namespace, prometheus):
    annotations = {"shunter/max-restarts": "5"}
    jobs = [train_job(annotations=annotations), train_job("bad"), train_job("held", "absent")]
    namespace.apply(runtime(step("node", pod=NO_NODE)), *jobs)
    eventually(lambda: prometheus.values('shunter_trainjob_restarts{trainjob="job"}') == ["0"])
    namespace.finish("node", "bad", code=1, message="no")
    figures = report(step=9, stepped=True, checkpoint=5, lost_steps=4, goodput=0.25)
    for restarts in (1, 2, 3):
        namespace.finish("node", code=1, message=figures)
        namespace.wait(restarts=restarts)
    (pod,) = eventually(lambda: namespace.live_pods("node"))
    ready = [{"type": "Ready", "status": "True"}]
    namespace.set_pod_status(pod, {"phase": "Running", "conditions": ready})
    namespace.wait(reason="StepRunning")
    path = namespace.path("TrainJob", "job") + "/status"
    namespace.cluster.api.request("PATCH", path, {"status": {"trainerStatus": PROGRESS}})


@pytest.fixture
def scene(tmp_path):
    with own_control_plane() as cluster:
        account = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
        with Proxy(account) as proxy, running_prometheus(cluster, tmp_path) as prometheus:
            flags = ["--workers=2", "--log-format=json"]
            operator = Replica(proxy.kubeconfig, tmp_path / "operator.log", *flags).start()
            try:
                stand_for(cluster, operator)
                yield Namespace(cluster), operator, proxy, prometheus
            finally:
                operator.stop()


def test_every_panel_has_data_and_every_alert_fires(scene):
    namespace, operator, proxy, prometheus = scene
    fired = set()

    def fires(*alerts):
        eventually(lambda: prometheus.firing() >= set(alerts))
        fired.update(name for name, _ in alerts)

    eventually(lambda: prometheus.values('shunter_operator_leader{pod="operator"}') == ["1"])
    eventually(lambda: not prometheus.firing())
    run_jobs(namespace, prometheus)
    of_jobs = {("TrainJobFailed", "bad"), ("TrainJobIsWaiting", "held")}
    of_jobs |= {(f"TrainJob{n}", "job") for n in ("KeepsRestarting", "IsSilent", "HasLowGoodput")}
    fires(*of_jobs)
    eventually(lambda: prometheus.firing() == of_jobs)

    queries = [t["expr"] for panel in DASHBOARD["panels"] for t in panel.get("targets", [])]
    assert [query for query in queries if not prometheus.values(as_grafana_sends(query))] == []
    for variable in (v for v in DASHBOARD["templating"]["list"] if v["type"] == "query"):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.ask(f"label/{label}/values", **{"match[]": as_grafana_sends(series)})

    proxy.holds_writes = proxy.refuses_writes = True
    namespace.apply(*(train_job(f"more-{number}", "absent") for number in range(60)))
    fires(("ShunterQueueIsLong", None))
    proxy.holds_writes = False
    fires(("ShunterReconcileErrors", None))
    namespace.cluster.api.request("DELETE", namespace.path("TrainJob"))
    eventually(lambda: not prometheus.values('{trainjob!="", __name__=~"shunter_.*"}'))
    operator.stop()
    fires(("ShunterHasNoLeader", None))
    assert fired == {rule["alert"] for group in GROUPS for rule in group["rules"]}
    print(f"\n{len(queries)} queries returned data, and {len(fired)} alerts fired")

    lines = [json.loads(line) for line in operator.past.splitlines()]
    failure = next(line for line in lines if line.get("phase") == "Failed")
    assert failure["namespace"] == namespace.name
    assert failure["trainjob"] == "bad"
