import socket
import socketserver
import threading

import yaml

import shunter
from tests.support.builders import claim, runtime, step, train_job
from tests.support.commands import eventually, write_yaml
from tests.support.commands import shunter as command
from tests.support.web import relay


def test_two_jobs_share_an_admins_claim_and_leave_it(namespace):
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


def test_steps_on_a_read_write_once_claim_stay_on_one_node(namespace):
    steps = [step(name, "sleep 3", claim=True) for name in ("a", "b", "c", "node")]
    namespace.apply(runtime(*steps), train_job())
    namespace.wait(phase="Complete")
    assert len({pod["spec"]["nodeName"] for pod in namespace.list("Pod")}) == 1


def test_shunter_run_reports_the_failed_nodes_own_error(namespace, tmp_path):
    script = 'if [ "$PET_NODE_RANK" = 1 ]; then echo "ValueError: odd rank"; exit 1; fi; sleep 600'
    path = write_yaml(tmp_path, runtime(step("node", script)), train_job(trainer={"numNodes": 2}))
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    done = command("run", path, env=env)
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        1,
        f'Running job in namespace "{namespace.name}"',
    )
    assert "node-1 failed: ValueError: odd rank" in namespace.status()["message"] in done.stderr
    eventually(lambda: len(namespace.pods("node")) == 1)
    assert command("logs", "job", env=env).stdout == "ValueError: odd rank\n"
    assert "FailedJobs" in command("status", "job", env=env).stdout
    assert command("run", path, env=env).returncode == 2
    command("delete", "job", env=env, check=True)
    assert command("list", env=env).stdout.startswith("No jobs in namespace")


def test_the_error_of_a_container_that_kubernetes_retried(namespace):
    retried = step(
        "node",
        "sleep 2; echo no luck; exit 4",
        pod={"restartPolicy": "OnFailure"},
        job={"backoffLimit": 1},
    )
    namespace.apply(runtime(retried), train_job())
    assert "exit code 4, after: no luck" in namespace.wait(phase="Failed")["message"]


def test_a_missing_secret_is_waited_for(namespace):
    node = step("node", container={"envFrom": [{"secretRef": {"name": "keys"}}]})
    namespace.apply(runtime(node), train_job())
    assert 'secret "keys" not found' in namespace.wait(reason="WaitingForSecret")["message"]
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
        script = "for n in $(seq 40); do echo $n; echo same; sleep 0.2; done"
        namespace.apply(runtime(step("node", script)), train_job())
        lines = []
        for line in shunter.TrainerClient(backend).get_job_logs("job", follow=True):
            lines.append(line)
            if line in ("10", "20"):
                connections.pop().shutdown(socket.SHUT_RDWR)
        server.shutdown()
    assert lines == [line for n in range(1, 41) for line in (str(n), "same")]
