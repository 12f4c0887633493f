"""The operator against the real control plane. Pods stay unscheduled, and the tests end them."""

import json
import uuid

import pytest

from tests.support.builders import chain, claim, pod_patch, runtime, step, train_job
from tests.support.cluster import NO_NODE
from tests.support.commands import eventually, free_ports

INITIALIZERS = ["job-dataset-initializer-0", "job-model-initializer-0"]


def idle(name="node", **options):
    return step(name, pod=NO_NODE, **options)


def settled(namespace):
    """Once a later job has been served, the operator has seen whatever came before it."""
    name = f"later-{len(namespace.names('TrainJob'))}"
    namespace.apply(train_job(name, runtime="absent"))
    namespace.wait(name, reason="WaitingForRuntime")


def nudge(namespace, condition):
    """Edits the job until `condition` holds, which saves waiting for the operator's next poll."""

    def holds():
        metadata = {"labels": {"nudge": uuid.uuid4().hex}}
        namespace.cluster.api.request(
            "PATCH", namespace.path("TrainJob", "job"), {"metadata": metadata}
        )
        return condition()

    eventually(holds)


def test_the_trainer_has_no_pod_until_both_initializers_are_complete(namespace):
    namespace.apply(runtime(*chain(pod=NO_NODE, claim=True)), train_job())
    namespace.finish("dataset-initializer")
    namespace.wait(finishedJobs=INITIALIZERS[:1])
    settled(namespace)
    assert namespace.names("Job") == INITIALIZERS
    assert namespace.pods("node") == []
    assert namespace.names("PersistentVolumeClaim") == ["initializer-job"]
    assert namespace.get("Service", "job")["spec"]["clusterIP"] == "None"
    assert "conditions" not in namespace.status()

    namespace.finish("model-initializer")
    namespace.finish("node")
    status = namespace.wait(phase="Complete")
    assert [(c["type"], c["reason"]) for c in status["conditions"]] == [
        ("Complete", "AllJobsCompleted")
    ]
    assert "Complete" in namespace.kubectl("get", "trainjobs").stdout


def test_a_failed_step_gives_its_error_and_ends_the_other_pods(namespace):
    namespace.apply(runtime(*chain(pod=NO_NODE)), train_job())
    eventually(lambda: namespace.pods("dataset-initializer"))
    namespace.finish("model-initializer", code=1, message="the model is gated")
    assert (
        "model-initializer failed: the model is gated" in namespace.wait(phase="Failed")["message"]
    )
    eventually(lambda: not namespace.pods("dataset-initializer"))
    assert namespace.names("Job") == INITIALIZERS[1:]
    eventually(lambda: "FailedJobs" in [event["reason"] for event in namespace.list("Event")])


def test_bad_jobs_fail_at_once_and_hold_up_no_other(namespace):
    cycle = runtime(step("a", after=["b"]), step("b", after=["a"]), name="cycle")
    slip = runtime(step("node", pod={"hostNetwrok": True}), name="slip")
    bad = {
        "x" * 40: ("finetune", {}, "use at most 33"),
        "key": ("finetune", {"args": ["epoch=1"]}, 'did you mean "epochs"'),
        "cycle": ("cycle", {}, "has a cycle"),
        "slip": ("slip", {}, 'unknown field "spec.template.spec.hostNetwrok"'),
    }
    jobs = [train_job(name, recipe, trainer=trainer) for name, (recipe, trainer, _) in bad.items()]
    for job in jobs[2:]:
        job["spec"]["runtimeRef"]["kind"] = "TrainingRuntime"
    namespace.apply(cycle, slip, runtime(idle()), *jobs, train_job())
    namespace.finish("node")
    namespace.wait(phase="Complete")
    for name, (*_, expected) in bad.items():
        assert expected in namespace.wait(name, phase="Failed", reason="InvalidSpec")["message"]
    assert namespace.names("Job") == ["job-node-0"]


def test_a_missing_runtime_and_claim_are_waited_for(namespace):
    namespace.apply(train_job(annotations={"shunter/claim": "fsx"}))
    assert '"test" does not exist' in namespace.wait(reason="WaitingForRuntime")["message"]
    namespace.apply(runtime(idle(claim=True)))
    assert '"fsx" does not exist' in namespace.wait(reason="WaitingForClaim")["message"]
    namespace.apply(claim("fsx"))
    namespace.finish("node")
    assert namespace.wait(phase="Complete")["claim"]["name"] == "fsx"


def test_a_class_without_read_write_many_is_explained(namespace):
    job = train_job(annotations={"shunter/storage-class": "block"}, trainer={"numNodes": 2})
    namespace.apply(runtime(step("node", claim=True)), job)
    assert "several nodes need ReadWriteMany" in namespace.wait(reason="WaitingForClaim")["message"]


@pytest.mark.parametrize("counted", ["count/jobs.batch", "pods"])
def test_a_quota_refusal_reaches_the_status_and_is_outlasted(namespace, counted):
    namespace.kubectl("create", "quota", "tight", f"--hard={counted}=0")
    eventually(lambda: namespace.get("ResourceQuota", "tight").get("status", {}).get("used"))
    namespace.apply(runtime(idle()), train_job())
    assert (
        "exceeded quota: tight"
        in namespace.wait(reason="TrainJobResourcesCreationFailed")["message"]
    )
    namespace.delete("ResourceQuota", "tight")
    namespace.finish("node")
    namespace.wait(phase="Complete")


def test_an_admission_refusal_reaches_the_status(namespace):
    namespace.restrict()
    namespace.apply(runtime(idle()), train_job())
    assert (
        "violates PodSecurity"
        in namespace.wait(reason="TrainJobResourcesCreationFailed")["message"]
    )


def test_kueues_sequence(namespace):
    def active():
        return sum(entry["active"] for entry in namespace.status()["jobsStatus"])

    def admit(**pod):
        namespace.patch("job", runtimePatches=[pod_patch("node", "kueue.x-k8s.io/manager", **pod)])
        namespace.patch("job", suspend=False)
        (pod,) = eventually(lambda: namespace.live_pods("node"))
        eventually(lambda: active() == 1)
        assert "conditions" not in namespace.status()
        return pod["spec"]["nodeSelector"]

    namespace.apply(runtime(idle("a"), idle(after=["a"])), train_job(suspend=True))
    assert namespace.wait(phase="Suspended")["conditions"][0]["type"] == "Suspended"
    assert eventually(lambda: namespace.get("Job", "job-a-0"))["spec"]["suspend"]
    namespace.patch("job", suspend=False)
    namespace.finish("a")
    eventually(lambda: namespace.pods("node"))
    for selector in ({"flavor": "spot"}, {}):
        namespace.patch("job", suspend=True)
        namespace.wait(phase="Suspended")
        eventually(lambda: active() == 0)
        assert namespace.live_pods("node") == []
        assert admit(nodeSelector=selector) == NO_NODE["nodeSelector"] | selector
    namespace.finish("node")
    assert namespace.wait(phase="Complete")["restarts"] == 0
    assert len(namespace.pods("a")) == 1


def test_a_restart_is_counted_and_spares_finished_steps(namespace):
    recipe = runtime(idle("a"), idle(after=["a"]), failurePolicy={"maxRestarts": 1})
    namespace.apply(recipe, train_job())
    namespace.finish("a")
    namespace.finish("node", code=1)
    namespace.wait(restarts=1)
    namespace.finish("node", code=1)
    namespace.wait(phase="Failed", reason="ReachedMaxRestarts", restarts=1)
    assert len(namespace.pods("a")) == 1


def test_a_finished_job_never_runs_again(namespace, operator):
    expiring = runtime(idle(claim=True), ttlSecondsAfterFinished=1)
    namespace.apply(expiring, train_job())
    namespace.finish("node")
    namespace.wait(phase="Complete")
    eventually(lambda: not namespace.names("Job") and not namespace.names("Service"))
    version = namespace.get("TrainJob", "job")["metadata"]["resourceVersion"]
    with operator.down():
        pass
    settled(namespace)
    assert namespace.get("TrainJob", "job")["metadata"]["resourceVersion"] == version
    assert namespace.names("Job") == []
    assert namespace.names("PersistentVolumeClaim") == ["initializer-job"]


def test_a_started_job_ignores_its_runtime_and_keeps_its_finished_steps(namespace, operator):
    namespace.apply(runtime(idle("a"), idle("b", after=["a"]), idle(after=["b"])), train_job())
    namespace.finish("a")
    namespace.wait(finishedJobs=["job-a-0"])
    namespace.apply(runtime(idle("other")))
    with operator.down():
        # A snapshot that Kubeflow Trainer made has no such label.
        namespace.kubectl("label", "configmap", "job-runtime-snapshot", "shunter/trainjob-")
        namespace.delete("Job", "job-a-0")
        namespace.finish("b")
    eventually(lambda: namespace.pods("node"))
    namespace.delete("TrainingRuntime", "test")
    namespace.finish("node")
    namespace.wait(phase="Complete")
    assert namespace.names("Job") == ["job-b-0", "job-node-0"]


def test_a_deadline(namespace):
    namespace.apply(runtime(idle()), train_job(activeDeadlineSeconds=2))
    namespace.wait(phase="Failed", reason="DeadlineExceeded")
    eventually(lambda: not namespace.names("Pod"))


def test_deleting_leaves_only_kept_claims_even_while_the_operator_is_down(namespace, operator):
    kept = train_job("kept", annotations={"shunter/keep-claim": "true"})
    recipe = runtime(idle("dataset-initializer"), idle(after=["dataset-initializer"], claim=True))
    namespace.apply(recipe, train_job(), kept, train_job("trains"))
    namespace.finish("dataset-initializer", "trains")
    eventually(lambda: len(namespace.names("Pod")) == 4)
    with operator.down():
        namespace.kubectl("delete", "trainjobs", "--all")
        kinds = ["Job", "Pod", "Service", "ConfigMap", "PersistentVolumeClaim"]
        left = ["kube-root-ca.crt", "shunter-progress-ca", "initializer-kept", "initializer-trains"]
        eventually(lambda: [name for kind in kinds for name in namespace.names(kind)] == left)


def test_the_same_name_again_at_once_inherits_nothing(namespace):
    job = train_job(annotations={"shunter/keep-claim": "false"})
    namespace.apply(runtime(idle(claim=True)), job)
    namespace.finish("node")
    namespace.wait(phase="Complete")
    namespace.delete("TrainJob", "job")
    namespace.apply(job)
    uid = namespace.get("TrainJob", "job")["metadata"]["uid"]
    eventually(lambda: namespace.live_pods("node"))
    assert "finishedJobs" not in namespace.status()
    children = {"Job": "job-node-0", "PersistentVolumeClaim": "initializer-job", "Service": "job"}
    for kind, name in children.items():
        assert namespace.get(kind, name)["metadata"]["ownerReferences"][0]["uid"] == uid


def test_what_others_made_is_left_alone(namespace):
    namespace.kubectl("create", "service", "clusterip", "job", "--clusterip=None")
    namespace.kubectl("create", "job", "job-node-0", "--image=localhost/busybox:test", "--", "true")
    service = namespace.get("Service", "job")
    namespace.apply(
        runtime(idle()), train_job(), train_job("other", managedBy="kueue.x-k8s.io/multikueue")
    )
    namespace.wait(reason="WaitingForName")
    namespace.delete("Job", "job-node-0")
    namespace.finish("node")
    namespace.wait(phase="Complete")
    assert namespace.get("Service", "job") == service
    assert namespace.status("other") == {}


def test_a_runtimes_name_cannot_lead_to_another_namespace(namespace, cluster):
    cluster.kubectl("apply", "-n", "default", "-f-", input=json.dumps(runtime(idle())))
    for name, path in {"a": "../../default/trainingruntimes/test", "b": ".."}.items():
        job = train_job(name)
        job["spec"]["runtimeRef"]["name"] = path
        namespace.apply(job)
        namespace.wait(name, reason="WaitingForRuntime")


def test_a_pod_group_is_made_when_the_gang_is_due(namespace, cluster):
    recipe = runtime(idle("a"), idle(after=["a"]), pod_group={"coscheduling": {}})
    namespace.apply(recipe, train_job(trainer={"numNodes": 2}))
    namespace.finish("a")
    assert (
        "install its scheduler"
        in namespace.wait(reason="TrainJobResourcesCreationFailed")["message"]
    )
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "metadata": {"name": "podgroups.scheduling.x-k8s.io"},
        "spec": {
            "group": "scheduling.x-k8s.io",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "scope": "Namespaced",
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        },
    }
    cluster.api.request(
        "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
    )
    nudge(namespace, lambda: len(namespace.pods("node")) == 2)
    assert namespace.get("PodGroup", "job")["spec"]["minMember"] == 2

    group = {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup"}
    group |= {"metadata": {"name": "admins"}, "spec": {"minMember": 9}}
    admins = cluster.api.request("POST", namespace.path("PodGroup"), group)
    namespace.apply(train_job("admins"))
    namespace.finish("a", "admins")
    namespace.wait("admins", reason="WaitingForName")
    assert namespace.get("PodGroup", "admins") == admins
    assert namespace.pods("node", "admins") == []


def test_what_kubeflow_left_behind_is_tidied(namespace):
    recipe = runtime(idle())
    recipe["metadata"]["finalizers"] = ["trainer.kubeflow.org/resource-in-use"]
    trainer = {"numProcPerNode": "cpu", "resourcesPerNode": {"limits": {"cpu": 2.5}}}
    namespace.apply(recipe, train_job(trainer=trainer))
    eventually(lambda: namespace.get("TrainJob", "job")["spec"]["trainer"]["numProcPerNode"] == 3)
    eventually(lambda: "finalizers" not in namespace.get("TrainingRuntime", "test")["metadata"])


def test_annotating_a_started_job(namespace):
    namespace.apply(runtime(idle(claim=True)), train_job())
    eventually(lambda: namespace.pods("node"))
    namespace.kubectl("annotate", "trainjob", "job", "shunter/keepclaim=true")
    eventually(lambda: 'did you mean "shunter/keep-claim"' in namespace.status()["message"])
    namespace.finish("node")
    namespace.wait(phase="Complete")
    namespace.kubectl("annotate", "trainjob", "job", "shunter/keep-claim=false")
    eventually(
        lambda: (
            "ownerReferences"
            in namespace.get("PersistentVolumeClaim", "initializer-job")["metadata"]
        )
    )


def test_a_webhook_that_is_down_reaches_the_status(namespace, cluster):
    hook = {
        "name": "down.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_ports(1)[0]}"},
        "rules": [
            {
                "apiGroups": ["batch"],
                "apiVersions": ["v1"],
                "resources": ["jobs"],
                "operations": ["CREATE"],
            }
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    cluster.api.request("POST", path, {"metadata": {"name": namespace.name}, "webhooks": [hook]})
    probe = ["create", "job", "probe", "--image=x", "--dry-run=server"]
    eventually(lambda: namespace.kubectl(*probe, check=False).returncode)
    namespace.apply(runtime(idle()), train_job())
    assert "down.example.com" in namespace.wait(reason="TrainJobResourcesCreationFailed")["message"]
    cluster.api.request("DELETE", f"{path}/{namespace.name}")
    nudge(namespace, lambda: namespace.pods("node"))


def test_what_is_nested_too_deep_for_python_is_refused_and_stops_no_other_job(namespace):
    def create(manifest):
        text = json.dumps(manifest).replace('"DEEP"', '{"a":' * 3000 + "1" + "}" * 3000)
        namespace.kubectl("create", "--raw", namespace.path(manifest["kind"]), "-f-", input=text)

    env = [{"name": "A", "valueFrom": "DEEP"}]
    create(runtime(idle(container={"env": env})))
    create(train_job("of-the-runtime"))
    create(train_job("own", runtime="absent", trainer={"env": env}))
    for name, field in (("of-the-runtime", 'runtime "test"'), ("own", "spec")):
        message = namespace.wait(name, phase="Failed")["message"]
        assert message.startswith(f"{field}: is nested more than 64 levels deep")
    settled(namespace)
    for kind, name in (("TrainJob", "own"), ("TrainingRuntime", "test")):
        namespace.delete(kind, name)  # kubectl may be asked for every namespace's
