import pytest

from shunter.planning.pvcs import ExistingPvc, MissingPvc
from tests.support.builders import (
    chain,
    claim,
    container_of,
    planned,
    pod_of,
    pod_patch,
    refusal,
    runtime,
    step,
    train_job,
)

SHARED, SINGLE = (
    ExistingPvc(spec={"accessModes": ["ReadWriteMany"]}),
    ExistingPvc(spec={"accessModes": ["ReadWriteOnce"]}),
)
KEPT = ExistingPvc(spec={"accessModes": ["ReadWriteMany"]}, labels={"shunter/kept": "true"})
ALL = dict.fromkeys(["fsx", "initializer-job", "initializer"], SHARED)


def finetune(**fields):
    return train_job(runtime="finetune", **fields)


@pytest.mark.parametrize(
    "declared", [None, runtime(*chain(claim=True))], ids=["policy", "claimName"]
)
@pytest.mark.parametrize(
    ("annotations", "existing", "name", "folder"),
    [
        ({"shunter/claim": "fsx"}, ALL, "fsx", "job-uid"),
        ({}, ALL, "initializer-job", None),
        ({}, {"initializer-job": KEPT}, "initializer-job", "job-uid"),
        ({}, {"initializer": SHARED}, "initializer", "job-uid"),
        ({}, {}, "initializer-job", None),
    ],
)
def test_which_pvc(declared, annotations, existing, name, folder):
    plan = planned(finetune(annotations=annotations), declared, existing)
    assert plan.mounted_claims == {name}
    assert bool(plan.claims) == (not existing)
    for each in plan.steps:
        mounts = container_of(plan, each.name)["volumeMounts"]
        # Only Shunter's own programs see the root of a shared PVC, for the cache.
        caches = folder and not declared and each.name not in ("node", "exporter")
        expected = [folder, None] if caches else [folder]
        assert [m.get("subPath") for m in mounts if m["name"] == "initializer"] == expected


def test_a_recorded_choice_stands():
    job = finetune() | {"status": {"claim": {"name": "initializer-job", "created": True}}}
    assert planned(job, claims={"initializer": SHARED}).mounted_claims == {"initializer-job"}


def test_a_named_pvc_is_never_created():
    with pytest.raises(MissingPvc):
        planned(finetune(annotations={"shunter/claim": "fsx"}))


def test_annotations_shape_a_new_pvc_and_a_runtimes_are_defaults():
    defaults = {"shunter/storage-class": "fast", "shunter/storage-size": "1Gi"}
    job = train_job(annotations={"shunter/storage-size": "9Gi", "shunter/keep-claim": "True"})
    (made,) = planned(job, runtime(*chain(claim=True), annotations=defaults)).claims
    assert made["spec"]["storageClassName"] == "fast"
    assert made["spec"]["resources"]["requests"] == {"storage": "9Gi"}
    assert "ownerReferences" not in made["metadata"]


def test_several_nodes_need_read_write_many():
    plan = planned(finetune(trainer={"numNodes": 2}))
    assert plan.claims[0]["spec"]["accessModes"] == ["ReadWriteMany"]
    assert "affinity" not in pod_of(plan, "node")
    error = refusal(planned, finetune(trainer={"numNodes": 2}), claims={"initializer": SINGLE})
    assert error.field == "spec.trainer.numNodes"


def test_other_pvcs_are_mounted_as_written():
    volumes = [{"name": "initializer", "persistentVolumeClaim": {"claimName": "mine"}}]
    job = train_job(runtimePatches=[pod_patch("node", volumes=volumes)])
    plan = planned(job, runtime(step("node", claim=True)))
    assert plan.claim is None
    assert plan.claims == []
    assert plan.mounted_claims == {"mine"}


@pytest.mark.parametrize(("policy", "owned"), [("Delete", True), ("Retain", False)])
def test_pvc_templates(policy, owned):
    node = step("node", container={"volumeMounts": [{"name": "scratch", "mountPath": "/s"}]})
    policies = [{"templates": [claim("scratch")], "retentionPolicy": {"whenDeleted": policy}}]
    plan = planned(train_job(), runtime(step("a"), node, volumeClaimPolicies=policies))
    assert plan.mounted_claims == {plan.claims[0]["metadata"]["name"]} == {"scratch-job"}
    assert ("ownerReferences" in plan.claims[0]["metadata"]) is owned
    assert "volumes" not in pod_of(plan, "a")


@pytest.mark.parametrize(
    "templates",
    [
        pytest.param([claim("x")], id="not-mounted"),
        pytest.param([claim("data"), claim("data")], id="twice"),
        pytest.param([claim("initializer")], id="also-a-volume"),
        pytest.param(
            [claim("data") | {"metadata": {"name": "data", "namespace": "a"}}], id="namespace"
        ),
    ],
)
def test_bad_templates(templates):
    other = step("a", container={"volumeMounts": [{"name": "data", "mountPath": "/d"}]})
    policies = [{"templates": templates}]
    body = runtime(other, step("node", claim=True), volumeClaimPolicies=policies)
    assert refusal(planned, train_job(), body).field == 'runtime "test" volumeClaimPolicies'


def test_a_patch_can_mount_a_template_in_another_step():
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/d"}]}
    job = train_job(runtimePatches=[pod_patch("a", containers=[{"name": "a", **mounts}])])
    recipe = runtime(
        step("a"),
        step("node", container=mounts),
        volumeClaimPolicies=[{"templates": [claim("data")]}],
    )
    assert pod_of(planned(job, recipe), "a")["volumes"][0]["persistentVolumeClaim"] == {
        "claimName": "data-job"
    }
