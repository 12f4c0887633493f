from tests.support.builders import chain, job_of, planned, runtime, step, train_job

TRAINER = {"numNodes": 3, "resourcesPerNode": {"requests": {"cpu": "500m", "memory": "1Ki"}}}


def pod_metadata(plan, name):
    return job_of(plan, name)["spec"]["template"]["metadata"]


def test_only_pods_that_exist_together_count():
    beside = step("server", after=["dataset-initializer", "model-initializer"])
    steps = [*chain(), beside, step("exporter", after=["node"])]
    plan = planned(train_job(trainer=TRAINER), runtime(*steps, pod_group={"coscheduling": {}}))
    assert plan.pod_group["spec"] == {
        "minMember": 4,
        "minResources": {"cpu": "1500m", "memory": "3072"},
        "scheduleTimeoutSeconds": 60,
    }
    label = "scheduling.x-k8s.io/pod-group"
    members = [s.name for s in plan.steps if label in pod_metadata(plan, s.name)["labels"]]
    assert members == ["node", "server"]


def test_volcano():
    metadata = {"annotations": {"scheduling.volcano.sh/queue-name": "night"}}
    patch = {
        "manager": "example.com/a",
        "trainingRuntimeSpec": {"template": {"metadata": metadata}},
    }
    policy = {"volcano": {"networkTopology": {"mode": "hard"}}}
    node = step("node", pod={"priorityClassName": "high"})
    plan = planned(train_job(runtimePatches=[patch]), runtime(node, pod_group=policy))
    assert plan.pod_group["apiVersion"] == "scheduling.volcano.sh/v1beta1"
    assert plan.pod_group["spec"] == {
        "minMember": 1,
        "minResources": {},
        "queue": "night",
        "priorityClassName": "high",
        "networkTopology": {"mode": "hard"},
    }
    assert pod_metadata(plan, "node")["annotations"]["scheduling.k8s.io/group-name"] == "job"
