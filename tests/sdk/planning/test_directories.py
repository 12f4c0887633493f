from shunter.planning.pvcs import ExistingPvc
from tests.support.builders import claim, planned, pod_of, runtime, step, train_job

SHARED = {"initializer": ExistingPvc(spec={"accessModes": ["ReadWriteMany"]})}


def made(plan):
    """By step, the paths that init containers make."""
    found = {
        each.name: [
            path
            for container in pod_of(plan, each.name).get("initContainers", [])
            for path in container.get("args", [])[2::3]
        ]
        for each in plan.steps
    }
    return {name: paths for name, paths in found.items() if paths}


def test_only_the_first_steps_make_the_jobs_directory():
    first = {"dataset-initializer": ["job-uid"], "model-initializer": ["job-uid"]}
    assert made(planned(train_job(runtime="finetune"), claims=SHARED)) == first
    assert made(planned(train_job(runtime="finetune"))) == {}


def test_the_init_container_has_the_rights_of_its_step_and_no_device():
    trainer = {"image": "mine", "resourcesPerNode": {"limits": {"nvidia.com/gpu": 1}}}
    job = train_job("job", "torch-distributed", {"shunter/storage-size": "1Gi"}, trainer=trainer)
    pod = pod_of(planned(job), "node")
    (first,), (main,) = pod["initContainers"], pod["containers"]
    assert first["image"] == "mine"
    assert first["securityContext"] == main["securityContext"]
    assert first["resources"]["limits"].keys() == {"cpu", "memory"}


def test_a_templates_sub_paths_are_made_after_the_runtimes_own_init_container():
    top = {"name": "data", "mountPath": "/data"}
    mounts = [top | {"subPath": "$(a)"}, top | {"mountPath": "/b", "subPathExpr": "$(POD)"}]
    env = [{"name": "POD", "value": "p"}]
    node = step(
        "node",
        container={"volumeMounts": mounts, "env": env},
        pod={"initContainers": [{"name": "own", "volumeMounts": [top]}]},
    )
    plan = planned(train_job(), runtime(node, volumeClaimPolicies=[{"templates": [claim("data")]}]))
    own, added = pod_of(plan, "node")["initContainers"]
    assert own["name"] == "own"
    assert made(plan) == {"node": ["$$(a)", "$(POD)"]}
    assert env[0] in added["env"]


def test_root_needs_no_init_container():
    node = step("node", claim=True, pod={"securityContext": {"runAsUser": 0}})
    assert made(planned(train_job(), runtime(node), SHARED)) == {}
