from shunter.lifecycle.actions import Apply, Create, Delete, waves


def test_only_creations_that_do_not_depend_on_each_other_go_together():
    snapshot, claim, service, job = (
        Create({"kind": kind}) for kind in ("ConfigMap", "PersistentVolumeClaim", "Service", "Job")
    )
    old, group = Delete("Job", "old", "uid"), Apply({"kind": "PodGroup"})
    assert list(waves([snapshot, old, old, claim, service, job, group, *[job] * 5])) == [
        [snapshot],
        [old],
        [old],
        [claim, service],
        [job],
        [group],
        [job] * 4,
        [job],
    ]
