"""An earlier release's TrainJobs, under today's operator and client."""

import pytest

from shunter.backends.kubernetes.backend import KubernetesBackend
from tests.support.commands import ROOT, cli, eventually, read_metrics
from tests.support.faults import steps_done
from tests.support.releases import same_curve


@pytest.fixture
def restored(release, namespace, operator, nodes):
    def restored(state):
        with operator.down():
            return release.restore(namespace, state)

    return restored


def uids(namespace):
    return {job["metadata"]["name"]: job["metadata"]["uid"] for job in namespace.list("Job")}


def test_a_finished_job_shows_its_history_and_gives_its_results(
    release, restored, namespace, tmp_path
):
    namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")  # for its image
    stored = restored("finished")["status"]
    backend = KubernetesBackend(namespace.cluster.api, namespace.name)
    job = backend.get("finished")
    assert backend.runtime_of(job).kind == "ClusterTrainingRuntime"  # the snapshot's
    curve = backend.history(job).series["loss"].points
    assert [loss for _, loss in curve] == pytest.approx(release.run("lora")["loss"], abs=1e-3)

    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    assert "Complete" in cli("status", "finished", env=env, check=True).stdout
    cli("results", "finished", tmp_path / "out", env=env, check=True)
    assert read_metrics(tmp_path / "out") == same_curve(release.run("lora")["loss"])
    assert (tmp_path / "out/model/model.safetensors").is_file()
    assert stored.items() <= namespace.status("finished").items()


def test_a_job_that_is_training_is_left_running_and_completes(restored, namespace):
    restored("training")
    before = uids(namespace)
    namespace.finish("node", "running")
    eventually(lambda: "running-exporter-0" in uids(namespace))
    assert before.items() <= uids(namespace).items()
    assert namespace.status("running")["restarts"] == 0


@pytest.mark.acceptance
def test_a_suspended_job_goes_on_to_the_same_losses(release, restored, namespace):
    restored("suspended")
    volume, expected = namespace.volume("initializer-running"), release.run("running")["loss"]
    before = read_metrics(volume / "output", "tokens_per_second")
    namespace.patch("running", suspend=False)
    eventually(lambda: steps_done(volume) >= len(expected), 300)
    namespace.patch("running", suspend=True)
    eventually(lambda: not namespace.live_pods("node", "running"))
    assert read_metrics(volume / "output", "tokens_per_second")[: len(before)] == before
    assert read_metrics(volume / "output")[: len(expected)] == same_curve(expected)
    assert namespace.pods("prepare", "running") == []
