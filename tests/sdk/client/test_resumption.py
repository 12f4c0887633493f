from shunter.backends.base import StoredJob
from shunter.client.resumption import copy_of
from tests.support.builders import pod_patch, train_job


def test_a_copy_has_the_users_patches_and_queue_but_not_kueues_admission():
    own, kueues = pod_patch("node"), pod_patch("node", "kueue.x-k8s.io/manager")
    job = train_job(runtimePatches=[own, kueues], annotations={"client.shunter/exported-uid": "x"})
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    copy = copy_of(StoredJob(job), "again")
    assert copy["spec"]["runtimePatches"] == [own]
    assert copy["metadata"] == {
        "name": "again",
        "labels": job["metadata"]["labels"],
        "annotations": {},
    }
