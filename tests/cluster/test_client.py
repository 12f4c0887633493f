"""Shunter's own SDK on the cluster, as a user with the `edit` role."""

import pytest

from shunter import CustomTrainerContainer, KubernetesBackendConfig, TrainerClient, options
from tests.support.commands import BIN, ROOT, run


@pytest.mark.acceptance
def test_the_function_example(namespace):
    namespace.restrict()
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    lines = run(
        BIN / "python", ROOT / "examples/function.py", env=env, check=True
    ).stdout.splitlines()
    assert "total 21" in lines
    assert lines[-1] == "Complete"


def test_a_container_with_options(namespace):
    client = TrainerClient(KubernetesBackendConfig(config_file=str(namespace.user_kubeconfig())))
    pod = options.PodTemplatePatch(
        spec=options.PodSpecPatch(node_selector={"kubernetes.io/hostname": "node2"})
    )
    step = options.ReplicatedJobPatch(
        "node", options.JobTemplatePatch(spec=options.JobSpecPatch(pod))
    )
    jobset = options.JobSetTemplatePatch(spec=options.JobSetSpecPatch([step]))
    name = client.train(
        trainer=CustomTrainerContainer("localhost/busybox:test", env={"API_KEY": "hunter2"}),
        options=[
            options.Labels({"team": "a"}),
            options.ActiveDeadlineSeconds(600),
            options.TrainerCommand(["sh", "-c"]),
            options.TrainerArgs(["trap exit TERM; echo ${#API_KEY}; sleep 600 & wait"]),
            options.RuntimePatch(options.TrainingRuntimeSpecPatch(jobset)),
        ],
    )
    assert next(client.get_job_logs(name, follow=True)) == "7"
    stored = namespace.get("TrainJob", name)
    assert stored["metadata"]["labels"] == {"team": "a"}
    assert stored["spec"]["activeDeadlineSeconds"] == 600
    assert "hunter2" not in str(stored)
    assert namespace.pods("node", name)[0]["spec"]["nodeName"] == "node2"
