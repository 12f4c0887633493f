"""The order of steps, JobSet's policies, and the children that a job creates and deletes."""

from dataclasses import replace

import pytest

from shunter.lifecycle.actions import batches
from shunter.lifecycle.observed import JobState, PvcState, Refusal, job_state
from tests.sdk.lifecycle.world import World, shipped, starting
from tests.support.builders import chain, claim, runtime, step, train_job


def started(*steps, job=None, **jobset):
    return World(job or train_job(), runtime(*steps, **jobset)).settle()


def with_scratch_pvc(**options):
    node = step("node", claim=True)
    container = node["template"]["spec"]["template"]["spec"]["containers"][0]
    container["volumeMounts"] = [*container["volumeMounts"], {"name": "tmp", "mountPath": "/t"}]
    return started(node, volumeClaimPolicies=[{"templates": [claim("tmp")]}], **options)


def test_a_step_waits_for_all_of_its_dependencies():
    world = started(*chain(claim=True))
    assert world.status.phase == "Initializing"
    assert world.complete("dataset-initializer").unfinished == ["model-initializer"]
    assert world.complete("model-initializer").unfinished == ["node"]
    assert world.status.phase == "Training"
    assert world.status.conditions is None
    assert world.complete("node").status.condition("Complete").reason == "AllJobsCompleted"


def test_no_job_is_sent_before_the_snapshot_the_pvc_and_the_service_exist():
    actions = World(train_job(), runtime(step("a", replicas=9), step("node", claim=True))).decide()
    sent = [[action.manifest["kind"] for action in batch] for batch in batches(actions.actions)]
    first = next(number for number, batch in enumerate(sent) if "Job" in batch)
    before = {kind for batch in sent[:first] for kind in batch}
    assert before == {"ConfigMap", "PersistentVolumeClaim", "Service"}
    assert sum(map(len, sent[first:])) == 10
    assert len(sent[first:]) < 10


def test_a_ready_dependency():
    world = started(step("server"), step("node", after=[("server", "Ready")]))
    assert world.unfinished == ["server"]
    assert world.change("server", ready=True).unfinished == ["node", "server"]


def test_steps_behind_a_ready_trainer_count_as_ready():
    world = started(
        step("a"), step("node", after=["a"]), step("b", after=["node"]), step("c", after=["b"])
    )
    assert sum(world.change("a", ready=True).counts("ready").values()) == 1
    world.complete("a").change("node", ready=True)
    assert world.counts("ready") == {"a": 0, "node": 1, "b": 1, "c": 1}


def test_the_steps_that_follow_the_trainer_stay_ready_to_the_end():
    world = started(step("node"), step("b", after=["node"])).complete("node")
    assert world.counts("ready") == {"node": 0, "b": 1}


def test_a_failure_ends_the_other_jobs_and_is_final():
    world = started(*chain()).fail("model-initializer")
    assert world.status.condition("Failed").reason == "FailedJobs"
    assert list(world.jobs) == ["job-model-initializer-0"]
    world.jobs.clear()
    assert world.suspend().suspend(False).status.reason == "FailedJobs"
    assert not world.jobs


def test_a_finished_step_does_not_run_again_when_its_job_is_deleted():
    world = started(*chain()).complete("dataset-initializer")
    del world.jobs["job-dataset-initializer-0"]
    assert world.settle().unfinished == ["model-initializer"]
    assert world.counts("succeeded")["dataset-initializer"] == 1


def test_a_running_job_that_is_deleted_is_created_again_once_its_pod_is_gone():
    world = started(step("node"))
    world.jobs.clear()
    assert world.settle().status.reason == "WaitingForPod"
    assert not world.jobs
    assert world.remove(world.pod()).settle().unfinished == ["node"]


@pytest.mark.parametrize(
    ("policy", "done"),
    [({"operator": "Any"}, True), ({"targetReplicatedJobs": ["a"]}, False), ({}, False)],
)
def test_success_policy(policy, done):
    world = started(step("a", replicas=2), step("node"), successPolicy=policy).complete("a")
    assert (world.status.phase == "Complete") is done
    assert bool(world.unfinished) is not done


def test_a_restart_is_counted_and_spares_finished_steps():
    world = started(step("a"), step("node", after=["a"]), failurePolicy={"maxRestarts": 1})
    assert world.complete("a").fail("node").status.restarts == 1
    assert world.jobs["job-node-0"].attempt == 1
    assert world.fail("node").status.reason == "ReachedMaxRestarts"
    names = [job["metadata"]["name"] for job in world.created]
    assert names == ["job-a-0", "job-node-0", "job-node-0"]


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({}, "FailJobSetFailurePolicyAction"),
        ({"action": "RestartJobSetAndIgnoreMaxRestarts"}, "StepStarting"),
        ({"targetReplicatedJobs": ["a"]}, "ReachedMaxRestarts"),
        ({"onJobFailureReasons": ["PodFailurePolicy"]}, "ReachedMaxRestarts"),
        ({"onJobFailureMessagePatterns": ["(", "a+!"]}, "FailJobSetFailurePolicyAction"),
        ({"onJobFailureMessagePatterns": ["(a+)+$"]}, "ReachedMaxRestarts"),
    ],
)
def test_failure_rules(rule, reason):
    policy = {"rules": [{"action": "FailJobSet"} | rule]}
    world = started(step("a"), step("node"), failurePolicy=policy)
    assert world.fail("node", message=f"x{'a' * 60}!").status.reason == reason


def test_suspend_and_resume():
    world = started(*chain(), job=train_job(suspend=True))
    assert [(c.type, c.status) for c in world.status.conditions] == [("Suspended", "True")]
    suspended = world.counts("suspended")
    assert suspended == {"dataset-initializer": 1, "model-initializer": 1, "node": 0}
    assert world.suspend(False).status.conditions is None
    assert not any(job.suspended for job in world.jobs.values())
    world.complete("dataset-initializer", "model-initializer", "node")
    assert [event.reason for event in world.events] == ["Suspended", "Resumed", "AllJobsCompleted"]


def test_the_deadline_starts_again_on_resume_and_deletes_no_pvc():
    world = with_scratch_pvc(job=train_job(activeDeadlineSeconds=10))
    assert world.wait(9).suspend().wait(100).suspend(False).wait(9).status.ending is None
    assert world.wait(1).status.condition("Failed").reason == "DeadlineExceeded"
    assert not world.jobs
    assert not world.objects["Service"]
    assert world.pvcs.keys() == {"initializer-job", "tmp-job"}


def test_the_ttl_removes_jobs_and_scratch_pvcs():
    world = with_scratch_pvc(ttlSecondsAfterFinished=5).complete("node")
    assert world.wait(4).jobs
    assert not world.wait(1).jobs
    assert list(world.pvcs) == ["initializer-job"]
    assert world.status.phase == "Complete"


def test_the_children_of_an_earlier_job_of_the_same_name_are_waited_for():
    world = World(train_job(), runtime(step("node", claim=True)))
    old = {"owner_uid": "earlier", "owner_kind": "TrainJob"}
    world.pvcs["initializer-job"] = PvcState(name="initializer-job", **old)
    world.jobs["job-node-0"] = JobState(name="job-node-0", step="node", complete=True, **old)
    for leftovers in (world.pvcs, world.jobs):
        assert world.settle().status.reason == "WaitingForName"
        assert not world.created
        leftovers.clear()
    assert world.settle().unfinished == ["node"]


def test_other_pvcs_are_not_looked_up_once_one_is_chosen():
    class Recording(dict):
        def get(self, name):
            asked.add(name)
            return super().get(name)

    world, asked = started(*chain(claim=True)), set()
    body, observed = world.view()
    world.decide((body, replace(observed, claims=Recording(observed.claims))))
    assert asked == {"initializer-job"}


@pytest.mark.parametrize(
    ("policy", "size", "reason"),
    [
        ("Retain", "1024Mi", "StepStarting"),
        ("Retain", "2Gi", "InvalidSpec"),
        ("Delete", "1Gi", "InvalidSpec"),
    ],
)
def test_a_templates_pvc_that_exists_already(policy, size, reason):
    node = step("node", container={"volumeMounts": [{"name": "data", "mountPath": "/d"}]})
    policies = [{"templates": [claim("data")], "retentionPolicy": {"whenDeleted": policy}}]
    world = World(train_job(), runtime(node, volumeClaimPolicies=policies))
    spec = claim("data", volumeName="pv", resources={"requests": {"storage": size}})["spec"]
    world.pvcs["data-job"] = PvcState(name="data-job", spec=spec)
    assert world.settle().status.reason == reason


def test_a_message_hides_the_jobs_secrets():
    world = World(
        train_job(trainer={"env": [{"name": "MY_TOKEN", "value": "hunter2!"}]}), runtime()
    )
    world.refusal = Refusal(message="hunter2! and https://me:pw@proxy", permanent=True)
    assert world.settle().status.ending.message == "<hidden> and https://<hidden>@proxy"


def test_after_a_resume_the_pod_group_counts_no_finished_step():
    world = started(step("a"), step("node"), pod_group={"coscheduling": {}}).complete("a")
    assert world.applied[0]["spec"]["minMember"] == 2
    assert world.suspend().suspend(False).applied[-1]["spec"]["minMember"] == 1


def test_a_job_is_active_until_its_suspension_is_confirmed():
    world = started(step("node")).edit(suspend=True)
    assert world.decide().status.jobs_status[0].active == 1

    body = world.created[0] | {"spec": world.created[0]["spec"] | {"suspend": True}}
    confirmed = {"conditions": [{"type": "Suspended", "status": "True"}]}
    for generation, status, active in ((1, {}, False), (2, {}, True), (2, confirmed, False)):
        metadata = body["metadata"] | {"generation": generation}
        assert job_state(body | {"metadata": metadata, "status": status}).active is active


@pytest.mark.parametrize(
    ("action", "counted"), [("RestartJob", 1), ("RestartJobAndIgnoreMaxRestarts", 0)]
)
def test_a_rule_can_restart_only_the_job_that_failed(action, counted):
    policy = {"maxRestarts": 2, "rules": [{"name": "one", "action": action}]}
    world = World(train_job(), runtime(step("node"), step("server"), failurePolicy=policy)).settle()
    server = world.jobs["job-server-0"].uid
    for restarts in (1, 2):
        assert world.fail("node").restarts == (restarts, restarts * counted)
    assert world.jobs["job-server-0"].uid == server
    assert world.unfinished == ["node", "server"]
    world.fail("node")
    assert (world.status.reason == "ReachedMaxRestarts") == bool(counted)


def own_code_with_an_export():
    world = starting(1, shipped("torch-distributed"), export_to="s3://bucket/out")
    return world.complete("prepare")


def test_an_export_that_is_withdrawn_takes_its_added_steps_with_it():
    world = own_code_with_an_export()
    world.job["metadata"]["annotations"] = {}
    assert list(world.settle().counts("active")) == ["node"]
    assert world.fail("node").status.phase == "Failed"


def test_an_added_exporter_that_has_started_is_waited_for():
    world = own_code_with_an_export().complete("node")
    world.job["metadata"]["annotations"] = {}
    assert world.settle().status.phase == "Exporting"
    assert "s3://bucket/out" in world.complete("exporter").status.message
