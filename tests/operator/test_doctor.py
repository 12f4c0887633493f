"""`shunter doctor` on the tests' own cluster. tests/acceptance/test_helm.py plants more faults."""

import zipfile

from tests.support.builders import runtime, step, train_job
from tests.support.cluster import NO_NODE
from tests.support.commands import cli


def test_it_finds_that_the_operator_has_no_deployment_and_its_bundle_has_no_secret(
    namespace, cluster, tmp_path
):
    trainer = {"env": [{"name": "PLAIN", "value": "hunter2"}], "args": ["hunter2"]}
    namespace.apply(runtime(step("node", pod=NO_NODE)), train_job(trainer=trainer))
    namespace.finish("node", code=1, message="could not log in with hunter2")
    assert "hunter2" in namespace.wait(phase="Failed")["message"]

    flags = ["-n", namespace.name, "--report", tmp_path / "bundle.zip"]
    done = cli("doctor", *flags, env={"KUBECONFIG": cluster.kubeconfig})
    assert done.returncode == 1
    (fault,) = (line for line in done.stdout.splitlines() if line.startswith("FAULT"))
    assert "it has no Deployment; install the chart" in fault
    with zipfile.ZipFile(tmp_path / "bundle.zip") as bundle:
        text = "".join(bundle.read(name).decode() for name in bundle.namelist())
    assert fault in text
    assert "phase: Failed" in text
    assert "hunter2" not in text


def test_a_viewer_is_told_what_is_lacking_and_what_cannot_be_known(namespace):
    printed = cli("doctor", env={"KUBECONFIG": namespace.user_kubeconfig("view")}).stdout
    assert f"ask for the role edit in {namespace.name}" in printed
    assert "ask an admin to run this" in printed
