import os

import pytest
import yaml

from shunter.api.errors import BackendError
from shunter.kubeconfig import ClusterAccess, proxy_from_environment


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def kubeconfig(path, name, user=None, **cluster):
    body = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": name}}],
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid", **cluster}}],
        "users": [{"name": name, "user": user or {"token": name}}],
    }
    path.write_text(yaml.safe_dump(body))
    return str(path)


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_proxied"),
    [
        ("https://api.corp.invalid", "", True),
        ("http://api.corp.invalid", "", False),
        ("https://127.0.0.2:6443", "", False),
        ("https://[::1]:6443", "", False),
        ("https://localhost:6443", "", False),
        ("https://api.corp.invalid", "a, *", False),
        ("https://api.corp.invalid", "corp.invalid", False),
        ("https://api.corp.invalid", ".corp.invalid", False),
        ("https://api.corp.invalid", "*.corp.invalid", False),
        ("https://api.corp.invalid", "orp.invalid", True),
        ("https://api.corp.invalid", "api.corp.invalid:443", False),
        ("https://api.corp.invalid", "api.corp.invalid:6443", True),
        ("https://192.0.2.1", "a, 192.0.2.0/24", False),
        ("https://192.0.2.1", "192.0.2.128/25", True),
        ("https://[2001:db8::1]", "2001:db8::/32", False),
    ],
)
def test_which_servers_the_environments_proxy_is_for(monkeypatch, server, no_proxy, is_proxied):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    proxy = proxy_from_environment(server)
    assert (proxy and proxy.url) == ("http://proxy.invalid:3128" if is_proxied else None)


def test_of_several_files_the_first_chooses_the_context(tmp_path):
    (tmp_path / "empty").touch()
    second = kubeconfig(tmp_path / "b", "second", **{"proxy-url": "socks5://proxy.invalid"})
    files = f"{tmp_path}/absent:{tmp_path}/empty:{kubeconfig(tmp_path / 'a', 'first')}:{second}"
    access = ClusterAccess.load(files)
    assert access.url == "https://first.invalid"
    assert access.namespace == "first"
    assert access.proxy is None
    assert access.headers() == {"Authorization": "Bearer first"}
    assert ClusterAccess.load(files, "second").proxy.url == "socks5://proxy.invalid:1080"


def test_reloading_never_moves_to_another_cluster(tmp_path):
    access = ClusterAccess.load(kubeconfig(tmp_path / "config", "first"))
    kubeconfig(tmp_path / "config", "first", server="https://second.invalid")
    assert access.reloaded().url == "https://first.invalid"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"proxy-url": "ftp://me:hunter2@proxy.invalid"}, "proxy-url"),
        ({"proxy-url": "http://me:hunter2@proxy.invalid:port"}, "proxy-url"),
        ({"certificate-authority-data": "bm90aGluZw=="}, "certificates"),
        ({"user": {"exec": {"apiVersion": "v1", "command": "false"}}}, "plugin false"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, changes, named):
    with pytest.raises(BackendError, match=named) as caught:
        ClusterAccess.load(kubeconfig(tmp_path / "config", "one", **changes))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text", ["", "a: [", "words", "- a", "current-context: a", "clusters: [a]"]
)
def test_a_file_that_is_no_kubeconfig(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(BackendError, match=r"(?i)kubeconfig"):
        ClusterAccess.load(str(tmp_path / "config"))
