from tests.support.builders import pod_patch, runtime, step, train_job
from tests.support.cluster import NO_NODE
from tests.support.commands import eventually


def test_a_class_that_binds_at_once_sends_no_step_to_the_trainers_nodes(namespace):
    first = step("a", claim=True, pod={"schedulingGates": [{"name": "example.com/held"}]})
    recipe = runtime(first, step("node", after=["a"], claim=True))
    patches = [pod_patch("node", nodeSelector={"pool": "gpu"})]
    namespace.apply(
        recipe,
        train_job("known", runtimePatches=patches),
        train_job("unknown", annotations={"shunter/storage-class": "none"}, runtimePatches=patches),
    )
    for name, selector in {"known": None, "unknown": {"pool": "gpu"}}.items():
        job = eventually(lambda name=name: namespace.get("Job", f"{name}-a-0"))
        assert job["spec"]["template"]["spec"].get("nodeSelector") == selector


def test_an_annotation_that_comes_too_late_is_remarked_on(namespace):
    namespace.apply(runtime(step("node", pod=NO_NODE)), train_job())
    eventually(lambda: namespace.live_pods("node"))
    keys = ["shunter/storage-size=1Gi", "shunter/export-to=s3://bucket/model"]
    namespace.kubectl("annotate", "trainjob", "job", *keys)
    eventually(lambda: "shunter/storage-size" in namespace.status()["message"])
    assert "shunter/export-to" in namespace.status()["message"]
    namespace.finish("node")
    namespace.wait(phase="Complete")
    assert namespace.names("PersistentVolumeClaim") == []
