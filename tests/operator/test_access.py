"""The client and the operator reach the real API server as kubectl would."""

import asyncio
import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest
import yaml
from kubernetes import client, config

from shunter.api.errors import BackendError
from shunter.backends.kubernetes.connection import ApiError, Connection
from shunter.backends.kubernetes.streams import pod_log, python_in
from shunter.kubeconfig import ClusterAccess
from shunter_operator.api_server import API_FAILURES, ApiServer
from tests.chaos.ground import Replica
from tests.support.cluster import Namespace, free_port
from tests.support.commands import eventually
from tests.support.tunnel import Tunnel

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
# Only the tunnel is ever asked for this name, and the server's certificate does not have it.
ELSEWHERE = {"server": "https://api.invalid:6443", "tls-server-name": "kubernetes.default"}


@pytest.fixture
def kubeconfig(cluster, tmp_path):
    def kubeconfig(user=None, **changes):
        body = yaml.safe_load(cluster.kubeconfig.read_text())
        body["clusters"][0]["cluster"] |= changes
        body["users"][0]["user"] = user or body["users"][0]["user"]
        (path := tmp_path / "kubeconfig").write_text(yaml.safe_dump(body))
        return str(path)

    return kubeconfig


@pytest.fixture
def tunnel(cluster):
    with Tunnel(urlsplit(cluster.api.access.url).port) as tunnel:
        yield tunnel


@contextlib.contextmanager
def client_session(path):
    api = Connection(path)
    yield lambda: api.request("POST", WHO_AM_I, {})["status"]["userInfo"]["username"]


@contextlib.contextmanager
def operator_session(path):
    async def connect():
        return ApiServer(ClusterAccess.load(path))

    with asyncio.Runner() as runner:
        api = runner.run(connect())
        try:
            yield lambda: runner.run(api.request("POST", WHO_AM_I, {}))["status"]["userInfo"][
                "username"
            ]
        finally:
            runner.run(api.aclose())


@pytest.fixture(params=[client_session, operator_session])
def session(request):
    """Yields a function that asks the server for the user's name."""
    return request.param


@pytest.fixture(scope="module")
def token(cluster):
    made = cluster.kubectl("create", "token", "shunter-operator", "-n", "kubeflow-system")
    return made.stdout.strip()


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_url_outranks_no_proxy(session, kubeconfig, tunnel, monkeypatch, scheme):
    monkeypatch.setenv("NO_PROXY", "*")
    with session(kubeconfig(**ELSEWHERE, **{"proxy-url": tunnel.url(scheme)})) as who:
        assert who() == "admin"
    assert tunnel.asked_for == ["api.invalid:6443"]


def test_https_proxy_serves_without_one(session, kubeconfig, tunnel, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", tunnel.url())
    monkeypatch.setenv("NO_PROXY", "other.invalid")
    with session(kubeconfig(**ELSEWHERE)) as who:
        assert who() == "admin"
    with session(kubeconfig()) as who:
        assert who() == "admin"
    assert tunnel.asked_for == ["api.invalid:6443"]  # loopback went directly


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_refused_proxy_password_is_in_no_error(session, kubeconfig, tunnel, scheme):
    path = kubeconfig(**ELSEWHERE, **{"proxy-url": tunnel.url(scheme, "team:hunter2")})
    with session(path) as who, pytest.raises((BackendError, *API_FAILURES)) as caught:
        who()
    shown = f"{caught.value} {caught.value!r}"
    assert "hunter2" not in shown
    assert "dGVhbTpodW50ZXIy" not in shown


def test_the_certificate_must_have_the_tls_server_name(session, kubeconfig):
    other = {"tls-server-name": "other.invalid"}
    failure = pytest.raises((BackendError, *API_FAILURES), match="CERTIFICATE_VERIFY_FAILED")
    with session(kubeconfig(**other)) as who, failure:
        who()


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_insecure_skip_tls_verify_takes_any_name(session, kubeconfig):
    changes = {"tls-server-name": "other.invalid", "insecure-skip-tls-verify": True}
    with session(kubeconfig(**changes)) as who:
        assert who() == "admin"


def plugin(answer):
    """An exec plugin that prints that file."""
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "cat",
            "args": [str(answer)],
        }
    }


def credential(**status):
    kind = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    return json.dumps(kind | {"status": status})


def test_a_plugin_is_asked_again_when_its_token_expires(
    session, cluster, kubeconfig, token, tmp_path
):
    other = cluster.kubectl("create", "token", "default", "-n", "default").stdout.strip()
    answer = tmp_path / "answer"
    answer.write_text(credential(token=token, expirationTimestamp="2020-01-01T00:00:00Z"))
    with session(kubeconfig(plugin(answer))) as who:
        assert who().endswith(":shunter-operator")
        answer.write_text(credential(token=other))
        assert who().endswith(":default")


def test_a_refused_token_file_is_read_again(session, kubeconfig, token, tmp_path):
    (file := tmp_path / "token").write_text("revoked")
    with session(kubeconfig({"tokenFile": str(file)})) as who:
        file.write_text(token + "\n")
        assert who().endswith(":shunter-operator")


def test_a_refused_plugin_may_answer_with_a_certificate(session, cluster, kubeconfig, tmp_path):
    (answer := tmp_path / "answer").write_text(credential(token="revoked"))
    pki = cluster.work / "control-plane/pki"
    certificate, key = ((pki / f"admin.{ending}").read_text() for ending in ("crt", "key"))
    with session(kubeconfig(plugin(answer))) as who:
        answer.write_text(credential(clientCertificateData=certificate, clientKeyData=key))
        assert who() == "admin"


def test_a_token_that_stays_wrong_is_an_error(kubeconfig):
    with client_session(kubeconfig({"token": "revoked"})) as who, pytest.raises(ApiError) as caught:
        who()
    assert caught.value.code == 401


def test_a_configuration_of_the_callers_own(kubeconfig, tunnel, token):
    own = client.Configuration()
    config.load_kube_config(kubeconfig({"token": token}, **ELSEWHERE), client_configuration=own)
    own.proxy, own.no_proxy = tunnel.url(), "other.invalid"
    answer = Connection(configuration=own).request("POST", WHO_AM_I, {})
    assert answer["status"]["userInfo"]["username"].endswith(":shunter-operator")


def test_logs_and_exec_take_the_same_way(cluster, nodes, kubeconfig, tunnel):
    namespace = Namespace(cluster)
    main = {"name": "main", "image": "localhost/busybox:test"}
    main["command"] = ["sh", "-c", "echo started; sleep 600"]
    spec = {"containers": [main], "terminationGracePeriodSeconds": 1}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec})
    eventually(lambda: namespace.get("Pod", "pod")["status"]["phase"] == "Running")
    pod, words = namespace.path("Pod", "pod"), "a b+c&d=½"
    ways = [ELSEWHERE | {"proxy-url": tunnel.url(scheme)} for scheme in ("http", "socks5")]
    for way in [{}, *ways]:
        api = Connection(kubeconfig(**way))
        assert next(pod_log(api, pod, "main", follow=True)) == "started"
        printed = python_in(api, pod, "main", ["-c", "import sys; print(sys.argv[1])", words])
        assert b"".join(printed).decode() == words + "\n"
    with pytest.raises(BackendError, match="it broke"):
        list(python_in(api, pod, "main", ["-c", "exit('it broke')"]))
    namespace.delete("Pod", "pod")


def test_healthz_follows_the_api_server_and_livez_does_not(cluster, kubeconfig, tunnel, tmp_path):
    def status(path):
        place = (socket.gethostname(), live) if path == "/livez" else ("127.0.0.1", replica.port)
        with contextlib.closing(http.client.HTTPConnection(*place)) as health:
            health.request("GET", path)
            return health.getresponse().status

    namespace = Namespace(cluster)
    path = kubeconfig(**ELSEWHERE, **{"proxy-url": tunnel.url()})
    flags = [
        "-n",
        namespace.name,
        "--lease-namespace",
        namespace.name,
        f"--liveness-port={(live := free_port())}",
    ]
    tunnel.is_open = False
    replica = Replica(path, tmp_path / "log", *flags).start(until="cannot write the Lease")
    try:
        assert status("/healthz") == 503
        assert status("/livez") == 200
        tunnel.is_open = True
        eventually(lambda: status("/healthz") == 200 and replica.is_working)
        tunnel.is_open = False
        eventually(lambda: status("/healthz") == 503)
        assert status("/livez") == 200
    finally:
        replica.stop()
    assert "Traceback" not in replica.past
