import os
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.s3", "tests.support.cluster", "tests.support.tiny"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# No test may use the developer's cluster, credentials, cloud or trackers.
_OWN = ("AWS_", "WANDB_", "MLFLOW_", "SHUNTER_LOG_FORMAT")
for name in [name for name in os.environ if name.startswith(_OWN) and name != "AWS_CA_BUNDLE"]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    KUBECONFIG="/no/kubeconfig",
    OMP_WAIT_POLICY="PASSIVE",  # tests share the cores, and a thread that spins would waste one
)
# Likewise gloo's reader, which wakes, takes the core from the holder of its lock, and spins. Under
# this policy, which the tests' processes inherit, a thread that wakes waits for its turn.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--no-processes", action="store_true", help="fail a test that starts one")


@pytest.fixture(scope="session", autouse=True)
def no_processes(pytestconfig):
    def refuse(event, arguments):
        if event in ("subprocess.Popen", "os.fork", "os.system"):
            pytest.fail(f"`make unit` starts no process, and this test did: {arguments[:2]}")

    if pytestconfig.getoption("--no-processes"):
        sys.addaudithook(refuse)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker has the cluster, and a file's tests share their fixtures."""
    for item in items:
        group = "cluster" if "cluster" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def shunter_home(tmp_path_factory, monkeypatch):
    from shunter.backends.local.backend import LocalBackend

    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SHUNTER_HOME", str(home))
    backend = LocalBackend()
    yield home
    for run in home.glob("runs/*"):
        backend.stop(run.name)
