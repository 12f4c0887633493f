import pytest

from shunter.api.errors import InvalidInput
from shunter.planning.kueue import without_admission
from tests.support.builders import (
    STARTED,
    container_of,
    planned,
    pod_of,
    pod_patch,
    runtime,
    step,
    train_job,
)

GPU = "nvidia.com/gpu"
DEVICES = {GPU: 1, "example.com/fpga": 2, "hugepages-2Mi": "4Mi"}


def queued(name, **resources):
    job = train_job(runtime=name, trainer={"resourcesPerNode": resources})
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    return job


@pytest.mark.parametrize("name", ["torch-distributed", "finetune-qwen3-8b"])
def test_a_jobs_request_for_a_device_is_its_limit_too(name):
    job = train_job(runtime=name, trainer={"resourcesPerNode": {"requests": DEVICES}})
    assert container_of(planned(job), "node")["resources"]["limits"].items() >= DEVICES.items()


def test_so_is_a_runtimes_in_any_container():
    asks = {"resources": {"requests": DEVICES | {"cpu": 1}}}
    pod = {"initContainers": [{"name": "first", **asks}]}
    planned_pod = pod_of(planned(train_job(), runtime(step("a", container=asks, pod=pod))), "a")
    for container in [*planned_pod["initContainers"], *planned_pod["containers"]]:
        assert container["resources"]["limits"] == DEVICES


@pytest.mark.parametrize(
    "resources",
    [
        {"requests": {GPU: 1}, "limits": {GPU: 2}},
        {"limits": {GPU: 0.5}},
        {"limits": {"hugepages-2Mi": "4Mi"}},
    ],
)
def test_what_the_api_server_would_refuse_is_refused_before_the_downloads(resources):
    with pytest.raises(InvalidInput) as refusal:
        planned(train_job(), runtime(step("a", container={"resources": resources})))
    assert refusal.value.field == 'step "a" container "a" resources'


@pytest.mark.parametrize(
    "resources",
    [{"limits": {GPU: 2}}, {"requests": {"cpu": 3}, "limits": {GPU: 4, "memory": "99Gi"}}],
)
def test_a_queued_job_uses_what_kueue_counts(resources):
    plan = planned(queued("finetune-qwen3-8b", **resources))
    assert container_of(plan, "node")["resources"] == resources


def test_a_queued_job_neither_loses_its_gpus_nor_uses_them_uncounted():
    job = queued("finetune-qwen3-8b", limits={"memory": "99Gi"})
    with pytest.raises(InvalidInput, match=f"{GPU}: 4") as refusal:
        planned(job)
    assert refusal.value.field == "spec.trainer.resourcesPerNode"
    assert container_of(planned(job | STARTED), "node")["resources"]["limits"][GPU] == 4


def test_a_job_without_its_admission_keeps_its_queue_and_its_own_patches():
    own, older = pod_patch("node"), {"metadata": {"labels": {"kueue.x-k8s.io/podset": "node"}}}
    job = queued("finetune")
    job["metadata"]["labels"]["kueue.x-k8s.io/prebuilt-workload-name"] = "job-1a2b3"
    job["spec"]["runtimePatches"] = [own, pod_patch("node", "kueue.x-k8s.io/manager")]
    job["spec"]["podTemplateOverrides"] = [older]
    expected = queued("finetune")
    expected["spec"]["runtimePatches"] = [own]
    assert without_admission(job) == expected
