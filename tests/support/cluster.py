"""The real test cluster, and the operator on it under its own service account."""

import contextlib
import random
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
import yaml

from shunter.backends.kubernetes.connection import Connection
from shunter_operator.kinds import Kind
from tests.support.commands import BIN, ROOT, TOOLS, eventually, free_ports, run, unavailable

SCRIPT = ROOT / "hack/cluster/cluster.sh"
GATEWAY = "10.200.0.1"
# With this, pods stay unscheduled, and a test plays the kubelet's part.
NO_NODE = {"nodeSelector": {"test": "nowhere"}}
_GROUPS = {
    "Job": "batch/v1",
    "Lease": "coordination.k8s.io/v1",
    "PodGroup": "scheduling.x-k8s.io/v1alpha1",
}


class Cluster:
    def __init__(self, work):
        self.work, self.kubeconfig = work, work / "admin.kubeconfig"
        self.api = Connection(str(self.kubeconfig))

    def kubectl(self, *arguments, check=True, **options):
        flags = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.work / "cache"]
        return run(TOOLS / "kubectl", *flags, *arguments, check=check, **options)

    def make(self, *arguments):
        return run("make", *arguments, env={"KUBECONFIG": self.kubeconfig}, cwd=ROOT, check=True)

    def expose(self, port):
        if not (self.work / f"relay-port{port}-in.pid").exists():
            run(SCRIPT, "expose", self.work, port, check=True)
        return f"http://{GATEWAY}:{port}"

    def require_nodes(self):
        if (self.work / "no-nodes").exists():
            unavailable((self.work / "no-nodes").read_text().strip())

    def kubeconfig_of(self, namespace, account):
        config = yaml.safe_load(self.kubeconfig.read_text())
        token = self.kubectl("create", "token", account, "-n", namespace, "--duration=3h").stdout
        config["users"][0]["user"] = {"token": token.strip()}
        config["contexts"][0]["context"]["namespace"] = namespace
        path = self.work / f"{namespace}-{account}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path


@contextlib.contextmanager
def running_cluster(**env):
    work = Path(tempfile.mkdtemp(prefix="shunter-"))  # short, because sockets live in it
    try:
        run(SCRIPT, "up", work, env={"API_PORT": free_ports(3)[0], **env}, check=True)
        yield Cluster(work)
    finally:
        run(SCRIPT, "down", work, check=True)
        shutil.rmtree(work)


def free_port():
    """Outside the range of outgoing connections, so that it stays free while a server is down."""
    while True:
        port = random.SystemRandom().randrange(29_600, 32_700)
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            return port


class Operator:
    def __init__(self, kubeconfig, log, *flags):
        self._command, self.log = [BIN / "shunter-operator", *flags], log
        self._env = {"KUBECONFIG": str(kubeconfig)}
        self.process = None

    def start(self, until="ready"):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self._command, env=self._env, stdout=log, stderr=log)
        eventually(lambda: until in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class Namespace:
    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{uuid.uuid4().hex[:8]}"
        cluster.api.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        eventually(lambda: self.get("ServiceAccount", "default"))

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.name, *arguments, **options)

    def apply(self, *objects, check=True):
        return self.kubectl("apply", "-f-", input=yaml.safe_dump_all(objects), check=check)

    def restrict(self):
        label = "pod-security.kubernetes.io/enforce=restricted"
        self.cluster.kubectl("label", "namespace", self.name, label)

    def user_kubeconfig(self, role="edit"):
        self.kubectl("create", "serviceaccount", role)
        account = f"--serviceaccount={self.name}:{role}"
        self.kubectl("create", "rolebinding", role, f"--clusterrole={role}", account)
        return self.cluster.kubeconfig_of(self.name, role)

    def path(self, kind, name=""):
        version = "trainer.kubeflow.org/v1alpha1" if "Train" in kind else _GROUPS.get(kind, "v1")
        return Kind(version, kind).path(self.name, name)

    def get(self, kind, name):
        return self.cluster.api.find(self.path(kind, name))

    def list(self, kind, labels=""):
        return self.cluster.api.items(self.path(kind), labelSelector=labels)

    def names(self, kind):
        return sorted(item["metadata"]["name"] for item in self.list(kind))

    def patch(self, name, **spec):
        self.cluster.api.request("PATCH", self.path("TrainJob", name), {"spec": spec})

    def delete(self, kind, name):
        self.cluster.api.request(
            "DELETE", self.path(kind, name), {"propagationPolicy": "Background"}
        )

    def status(self, name="job"):
        return self.get("TrainJob", name).get("status", {})

    def wait(self, name="job", seconds=90, **fields):
        def reached():
            status = self.status(name)
            if all(status.get(key) == value for key, value in fields.items()):
                return status
            assert status.get("phase") not in ("Complete", "Failed"), status
            return None

        try:
            return eventually(reached, seconds)
        except AssertionError as error:
            raise AssertionError(
                f"wanted {fields}, but the status is {self.status(name)}"
            ) from error

    def pods(self, step, job="job"):
        labels = f"shunter/trainjob={job},jobset.sigs.k8s.io/replicatedjob-name={step}"
        return self.list("Pod", labels)

    def live_pods(self, step, job="job"):
        return [
            pod
            for pod in self.pods(step, job)
            if pod["status"]["phase"] in ("Pending", "Running")
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def set_pod_status(self, pod, status):
        path = self.path("Pod", pod["metadata"]["name"]) + "/status"
        self.cluster.api.request("PATCH", path, {"status": status})

    def finish(self, step, job="job", code=0, message=""):
        """Ends an unscheduled pod as a kubelet would. The real Job controller does the rest."""
        pod = eventually(lambda: self.live_pods(step, job))[0]
        ended = {"terminated": {"exitCode": code, "message": message}}
        container = {"name": step, "state": ended, "image": "", "imageID": "", "ready": False}
        phase = "Failed" if code else "Succeeded"
        self.set_pod_status(
            pod, {"phase": phase, "containerStatuses": [container | {"restartCount": 0}]}
        )

    def volume(self, claim):
        name = self.get("PersistentVolumeClaim", claim)["spec"]["volumeName"]
        volume = self.cluster.api.find(f"/api/v1/persistentvolumes/{name}")
        return Path((volume["spec"].get("hostPath") or volume["spec"]["local"])["path"])


@pytest.fixture(scope="session")
def cluster():
    with running_cluster() as cluster:
        cluster.kubectl("apply", "--server-side", "-k", ROOT / "manifests/crds")
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        install = cluster.kubectl("kustomize", ROOT / "manifests/overlays/default").stdout
        # The tests run the operator as a process, so that they can stop it at once.
        objects = [item for item in yaml.safe_load_all(install) if item["kind"] != "Deployment"]
        cluster.kubectl("apply", "--server-side", "-f-", input=yaml.safe_dump_all(objects))
        yield cluster


@pytest.fixture(scope="session")
def operator(cluster):
    kubeconfig = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
    port = free_port()
    flags = [f"--progress-url=https://{GATEWAY}:{port}"]
    if not (cluster.work / "no-nodes").exists():
        cluster.expose(port)
    operator = Operator(kubeconfig, cluster.work / "operator.log", *flags).start()
    operator.progress_port = port
    yield operator
    operator.stop()


@pytest.fixture
def namespace(cluster, operator):
    namespace = Namespace(cluster)
    yield namespace
    for job in namespace.names("TrainJob"):
        namespace.delete("TrainJob", job)
    assert "Traceback" not in operator.log.read_text()


@pytest.fixture
def nodes(cluster):
    cluster.require_nodes()
