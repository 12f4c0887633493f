"""A user's own function on real nodes, under the `restricted` level."""

import pytest

from shunter import (
    CustomTrainer,
    KubernetesBackendConfig,
    S3ModelInitializer,
    TrainerClient,
)
from shunter.options import Annotations
from tests.support.cluster_finetune import s3_secret
from tests.support.commands import cli, eventually
from tests.support.frameworks import CASES
from tests.support.own_code import example, going_on_from
from tests.support.s3 import BUCKET


@pytest.fixture
def client(namespace):
    namespace.restrict()
    namespace.kubeconfig = str(namespace.user_kubeconfig())
    return TrainerClient(
        KubernetesBackendConfig(namespace=namespace.name, config_file=namespace.kubeconfig)
    )


def evict(namespace, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": pod["metadata"]}
    path = namespace.path("Pod", pod["metadata"]["name"]) + "/eviction"
    namespace.cluster.api.request("POST", path, eviction)


def evict_and_go_on(namespace, client, name):
    namespace.wait(name, phase="Training")
    eventually(lambda: namespace.status(name).get("trainerStatus", {}).get("progressPercentage"))
    evict(namespace, max(namespace.pods("node", name), key=lambda pod: pod["spec"]["hostname"]))
    status = namespace.wait(name, phase="Complete", seconds=300)
    assert (status["restarts"], status["countedRestarts"]) == (1, 0)
    return going_on_from(client.get_job_logs(name))


@pytest.mark.acceptance
def test_the_plain_example_goes_on_after_an_eviction(namespace, client, tmp_path):
    name = example("plain_pytorch").submit(client, steps=300)
    assert 1 < evict_and_go_on(namespace, client, name) < 300
    cli("results", name, tmp_path / "out", env={"KUBECONFIG": namespace.kubeconfig}, check=True)
    assert (tmp_path / "out/model.pt").is_file()


@pytest.mark.acceptance
def test_the_example_with_transformers_goes_on_and_is_exported(
    namespace, cluster, client, s3, tiny_model
):
    namespace.apply(secret := s3_secret(cluster, s3))
    names = ("endpoint", "access_key_id", "secret_access_key", "region")
    keys = {name: secret["stringData"].get(name.upper()) for name in names}
    model = S3ModelInitializer(s3.put_folder(tiny_model.name, tiny_model), **keys)
    export = {"shunter/export-to": f"s3://{BUCKET}/{namespace.name}", "shunter/credentials": "s3"}
    name = example("transformers_trainer").submit(client, model, 1500, [Annotations(export)])
    assert 1 < evict_and_go_on(namespace, client, name) < 1500
    listed = s3.client.list_objects_v2(Bucket=BUCKET, Prefix=namespace.name)["Contents"]
    assert any(entry["Key"].endswith("model.safetensors") for entry in listed)


def test_mpi_runs_ranks_on_two_pods_and_its_workers_then_go(namespace, client):
    function, said = CASES["deepspeed"]
    name = client.train("deepspeed-distributed", trainer=CustomTrainer(function, num_nodes=2))
    namespace.wait(name, phase="Complete")
    assert list(client.get_job_logs(name)).count(said) == 2
    eventually(lambda: not namespace.pods("node", name))
    assert namespace.names("PersistentVolumeClaim") == []


@pytest.mark.acceptance
def test_mpi_restarts_as_a_group_when_a_worker_is_evicted(namespace, client):
    def wait_once():
        import os
        import time

        from mpi4py import MPI

        print("began", flush=True)
        if os.environ["SHUNTER_RESTARTS"] == "0":
            time.sleep(600)
        MPI.COMM_WORLD.barrier()

    options = [Annotations({"shunter/storage-size": "1Gi"})]
    trainer = CustomTrainer(wait_once, num_nodes=2)
    name = client.train("deepspeed-distributed", trainer=trainer, options=options)
    eventually(lambda: list(client.get_job_logs(name)).count("began") == 2)
    evict(namespace, namespace.pods("node", name)[0])
    status = namespace.wait(name, phase="Complete", seconds=180)
    assert (status["restarts"], status["countedRestarts"]) == (1, 0)
