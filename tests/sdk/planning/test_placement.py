import pytest

from shunter.planning.plan import helper_plan
from shunter.planning.pvcs import ClusterStorage, ExistingPvc
from shunter.training.catalogue import shipped_runtime
from tests.support.builders import STARTED, planned, pod_of, pod_patch, train_job

GPU = {"pool": "gpu"}
ZONE = {"topology.kubernetes.io/zone": "a"}
FIRST, LATER = ["dataset-initializer", "model-initializer"], ["prepare", "exporter"]
ONE_GPU = {"resourcesPerNode": {"limits": {"nvidia.com/gpu": 1}}}


def on_gpus(*patches, annotations=None, **pod):
    own = pod_patch("node", **{"nodeSelector": GPU} | pod)
    return train_job(
        "job", "finetune", annotations, trainer=ONE_GPU, runtimePatches=[own, *patches]
    )


def on_the_trainers_nodes(plan):
    return [name for name in FIRST + LATER if pod_of(plan, name).get("nodeSelector") == GPU]


def storage_class(name, provisioner, mode, default=False):
    marks = {"storageclass.kubernetes.io/is-default-class": str(default).lower()}
    metadata = {"name": name, "annotations": marks}
    return {"metadata": metadata, "provisioner": provisioner, "volumeBindingMode": mode}


def admission(**pods):
    """As Kueue writes it: every step, with its pod set's label."""
    steps = []
    for name in [*FIRST, *LATER, "node"]:
        metadata = {"labels": {"kueue.x-k8s.io/podset": name}}
        pod = {"metadata": metadata, "spec": pods["node" if name == "node" else "others"]}
        steps.append({"name": name, "template": {"spec": {"template": pod}}})
    spec = {"template": {"spec": {"replicatedJobs": steps}}}
    return {"manager": "kueue.x-k8s.io/manager", "trainingRuntimeSpec": spec}


def test_only_the_steps_that_bind_a_pvc_go_to_the_trainers_nodes():
    plan = planned(on_gpus())
    assert on_the_trainers_nodes(plan) == FIRST
    for step in plan.steps:
        template = step.jobs[0]["spec"]["template"]
        pod = template["spec"]
        taints = [t["key"] for t in pod["tolerations"] if t["effect"] == "NoSchedule"]
        assert taints == ["nvidia.com/gpu"]
        (term,) = pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert (
            term["labelSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        )


@pytest.mark.parametrize(
    ("name", "expected"),
    [(None, []), ("ebs", FIRST), ("filestore", []), ("ceph", []), ("unknown", FIRST)],
)
def test_a_class_that_no_pod_binds_needs_no_gpu_node(name, expected):
    classes = [
        storage_class("ebs", "ebs.csi.aws.com", "WaitForFirstConsumer"),
        storage_class("efs", "efs.csi.aws.com", "Immediate", default=True),
        storage_class("filestore", "filestore.csi.storage.gke.io", "WaitForFirstConsumer"),
        storage_class("ceph", "cephfs.csi.ceph.com", "Immediate"),
    ]
    job = on_gpus(annotations=name and {"shunter/storage-class": name})
    assert on_the_trainers_nodes(planned(job, storage=ClusterStorage(classes))) == expected


@pytest.mark.parametrize(
    ("mode", "bound", "expected"),
    [("ReadWriteMany", False, []), ("ReadWriteOnce", True, []), ("ReadWriteOnce", False, FIRST)],
)
def test_an_existing_pvc(mode, bound, expected):
    claims, storage = (
        {"initializer": ExistingPvc(spec={"accessModes": [mode]})},
        {"initializer": ExistingPvc(bound=bound)},
    )
    plan = planned(on_gpus(), claims=claims, storage=ClusterStorage(claims=storage))
    assert on_the_trainers_nodes(plan) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"hostPath": {"path": "/nvme"}}, LATER),
        ({"persistentVolumeClaim": {"claimName": "unbound"}}, ["prepare"]),
    ],
)
def test_the_trainers_other_volumes_may_tie_a_step_to_its_nodes(source, expected):
    plan = planned(on_gpus(volumes=[{"name": "more", **source}]))
    assert on_the_trainers_nodes(plan) == FIRST + expected


def test_a_step_keeps_the_flavor_that_kueue_gave_it_in_the_trainers_zone():
    flavors = admission(
        node={"nodeSelector": {"accelerator": "h100"}}, others={"nodeSelector": {"family": "m7"}}
    )
    plan = planned(on_gpus(flavors, nodeSelector=ZONE))
    assert pod_of(plan, "node")["nodeSelector"] == {"accelerator": "h100"} | ZONE
    for name in FIRST:
        assert pod_of(plan, name)["nodeSelector"] == {"family": "m7"} | ZONE
        affinity = pod_of(plan, name)["affinity"]["nodeAffinity"]
        assert list(affinity) == ["preferredDuringSchedulingIgnoredDuringExecution"]
    assert pod_of(plan, "exporter")["nodeSelector"] == {"family": "m7"}


def test_a_step_whose_node_kueue_chooses_gets_no_selector():
    gated = {"schedulingGates": [{"name": "kueue.x-k8s.io/topology"}]}
    assert on_the_trainers_nodes(planned(on_gpus(admission(node=gated, others=gated)))) == []


def test_a_flavors_tolerations_join_the_jobs_own():
    flavors = admission(node={"tolerations": [{"key": "spot"}]}, others={})
    plan = planned(on_gpus(flavors, tolerations=[{"key": "team"}]))
    assert {"spot", "team"} <= {entry["key"] for entry in pod_of(plan, "node")["tolerations"]}


def test_a_clients_pod_needs_neither_a_gpu_node_nor_kueue():
    flavor = {
        "nodeSelector": {"flavor": "spot"},
        "tolerations": [{"key": "spot"}],
        "schedulingGates": [{"name": "kueue.x-k8s.io/topology"}],
    }
    job = planned(on_gpus(admission(node=flavor, others=flavor)) | STARTED).job
    plan = helper_plan(job, shipped_runtime("finetune"))
    for name in ("dataset-initializer", "exporter"):
        assert pod_of(plan, name).keys().isdisjoint(["nodeSelector", "schedulingGates"])
        assert {t["key"] for t in pod_of(plan, name)["tolerations"]} == {"spot", "nvidia.com/gpu"}
