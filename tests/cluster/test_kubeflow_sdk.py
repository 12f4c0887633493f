"""Kubeflow's own SDK, unmodified, as a user with the `edit` role."""

from kubeflow.trainer import CustomTrainer, KubernetesBackendConfig, TrainerClient

from shunter.training.catalogue import shipped_names
from tests.support.commands import eventually


def all_reduce():
    import os
    import time

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    value = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(value)
    print(f"sum {value.item()}", flush=True)
    while not os.path.exists("stop"):  # noqa: PTH110
        time.sleep(0.2)
    dist.destroy_process_group()


def test_a_function_on_two_nodes(namespace, operator, caplog):
    namespace.restrict()
    config = KubernetesBackendConfig(
        config_file=str(namespace.user_kubeconfig()), namespace=namespace.name
    )
    client = TrainerClient(config)
    assert sorted(runtime.name for runtime in client.list_runtimes()) == shipped_names()
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []

    trainer = CustomTrainer(func=all_reduce, num_nodes=2, resources_per_node={"cpu": 0.5})
    with operator.down():  # so that no pod starts before the suspension
        name = client.train(trainer=trainer)
        namespace.patch(name, suspend=True)
    namespace.wait(name, phase="Suspended")
    assert client.get_job(name).status == "Created"
    namespace.patch(name, suspend=False)
    job = client.wait_for_job_status(name, {"Running"}, polling_interval=1)

    assert "sum 3" in client.get_job_logs(name, "node-1", follow=True)
    for step in job.steps:
        namespace.kubectl("exec", step.pod_name, "--", "touch", "stop", check=False)
    client.wait_for_job_status(name, polling_interval=1)
    assert "sum 3" in client.get_job_logs(name)
    wanted = {"Suspended", "Resumed", "Started", "AllJobsCompleted"}
    eventually(lambda: wanted <= {event.reason for event in client.get_job_events(name)})
    assert [listed.status for listed in client.list_jobs()] == ["Complete"]
    client.delete_job(name)
    eventually(lambda: not namespace.names("Pod"))
