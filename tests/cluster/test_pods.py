import socket
import socketserver
import threading

import pytest
import yaml

import shunter
from shunter.backends.kubernetes.backend import KubernetesBackend
from tests.support.builders import claim, runtime, step, train_job
from tests.support.commands import ROOT, cli, eventually, write_yaml
from tests.support.web import relay


def test_two_jobs_share_an_admins_pvc_and_their_directories_are_pruned(namespace):
    write = step("a", "echo $NAME >> /workspace/mine", claim=True)
    write["template"]["spec"]["template"]["spec"]["containers"][0]["env"] = [
        {
            "name": "NAME",
            "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['shunter/trainjob']"}},
        }
    ]
    check = step("node", 'test "$(ls /workspace)" = mine', after=["a"], claim=True)
    namespace.apply(claim("initializer"), runtime(write, check), train_job("one"), train_job("two"))
    folders = {
        name: namespace.wait(name, phase="Complete")["claim"]["folder"] for name in ("one", "two")
    }
    before = namespace.get("PersistentVolumeClaim", "initializer")
    assert namespace.names("PersistentVolumeClaim") == ["initializer"]

    namespace.kubectl("delete", "trainjobs", "--all")
    eventually(lambda: not namespace.names("Pod"))
    assert namespace.get("PersistentVolumeClaim", "initializer") == before
    for name, folder in folders.items():
        assert (namespace.volume("initializer") / folder / "mine").read_text() == f"{name}\n"

    namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")  # for its image
    for directory in (top := namespace.volume("initializer"), top / folders["one"]):
        directory.chmod(0o777)  # busybox wrote as root, and the helper pod is not root
    backend = KubernetesBackend(namespace.cluster.api, namespace.name)
    (removed,) = backend.cache_entries(None, [folders["one"], "$(HOME)"])
    assert removed.label == "one"
    assert [path.name for path in top.iterdir()] == [folders["two"]]


def test_steps_on_a_read_write_once_pvc_stay_on_one_node(namespace):
    steps = [step(name, "sleep 1", claim=True) for name in ("a", "b", "c", "node")]
    namespace.apply(runtime(*steps), train_job())
    namespace.wait(phase="Complete")
    assert len({pod["spec"]["nodeName"] for pod in namespace.list("Pod")}) == 1


def test_shunter_run_reports_the_failed_pods_own_error(namespace, tmp_path):
    path = write_yaml(tmp_path, runtime(step("node", "echo ValueError: odd; exit 1")), train_job())
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    done = cli("run", path, env=env)
    assert done.returncode == 1
    assert namespace.name in done.stdout.splitlines()[0]
    assert "ValueError: odd" in namespace.status()["message"] in done.stderr
    assert cli("logs", "job", env=env).stdout == "ValueError: odd\n"
    assert "FailedJobs" in cli("status", "job", env=env).stdout
    assert cli("run", path, env=env).returncode == 2
    cli("delete", "job", env=env, check=True)
    assert namespace.names("TrainJob") == []


def test_the_error_of_a_container_that_kubernetes_retried(namespace):
    retried = step(
        "node",
        "sleep 2; echo no luck; exit 4",
        pod={"restartPolicy": "OnFailure"},
        job={"backoffLimit": 1},
    )
    namespace.apply(runtime(retried), train_job())
    assert "no luck" in namespace.wait(phase="Failed")["message"]


# The kubelet takes ten seconds to try again.
@pytest.mark.parametrize("arrives", [False, pytest.param(True, marks=pytest.mark.acceptance)])
def test_a_missing_secret_is_waited_for(namespace, arrives):
    node = step("node", container={"envFrom": [{"secretRef": {"name": "keys"}}]})
    namespace.apply(runtime(node), train_job())
    assert 'secret "keys" not found' in namespace.wait(reason="WaitingForSecret")["message"]
    if arrives:
        namespace.kubectl("create", "secret", "generic", "keys")
        namespace.wait(phase="Complete")


def test_the_secret_hf_token_reaches_the_initializers(namespace):
    namespace.kubectl(
        "create", "secret", "generic", "hf-token", "--from-literal=token=hf-test-token"
    )
    shipped = namespace.get("ClusterTrainingRuntime", "finetune")
    initializer = shipped["spec"]["template"]["spec"]["replicatedJobs"][1]
    container = initializer["template"]["spec"]["template"]["spec"]["containers"][0]
    container["command"] = ["sh", "-c", 'test "$SHUNTER_DEFAULT_HF_TOKEN" = hf-test-token']
    policies = shipped["spec"]["template"]["spec"]["volumeClaimPolicies"]
    namespace.apply(runtime(initializer, volumeClaimPolicies=policies), train_job())
    namespace.wait(phase="Complete")


def test_following_a_log_survives_dropped_streams_without_repeats(namespace, tmp_path):
    config = yaml.safe_load(namespace.cluster.kubeconfig.read_text())
    cluster, connections = config["clusters"][0]["cluster"], []
    port = int(cluster["server"].rpartition(":")[2])

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                connections.append(self.request)
                relay(self.request, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster["server"] = f"https://127.0.0.1:{server.server_address[1]}"
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        backend = shunter.KubernetesBackendConfig(
            config_file=str(tmp_path / "config"), namespace=namespace.name
        )
        script = "for n in $(seq 40); do echo $n; echo same; sleep 0.1; done"
        namespace.apply(runtime(step("node", script)), train_job())
        lines = []
        for line in shunter.TrainerClient(backend).get_job_logs("job", follow=True):
            lines.append(line)
            if line in ("10", "20"):
                connections.pop().shutdown(socket.SHUT_RDWR)
        server.shutdown()
    assert lines == [line for n in range(1, 41) for line in (str(n), "same")]


@pytest.mark.acceptance
def test_a_job_leaves_a_node_on_which_it_failed_twice(namespace):
    node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    wanted = {
        "weight": 30,
        "preference": {
            "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node1"]}]
        },
    }
    pod = {
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wanted]}}
    }
    body = runtime(step("node", '[ "$NODE" != node1 ]', pod=pod, container={"env": [node]}))
    namespace.apply(body, train_job(annotations={"shunter/max-restarts": "5"}))
    assert namespace.wait(phase="Complete")["failedNodes"] == ["node1", "node1"]
