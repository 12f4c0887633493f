import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.lifecycle.observed import ClaimState, JobState, PodState, Refusal, job_state
from tests.support.builders import chain, claim, runtime, step, train_job
from tests.support.rehearsal import Rehearsal

COMPLETE = ("Complete", "AllJobsCompleted")


def started(*steps, job=None, **jobset):
    return Rehearsal(job or train_job(), runtime(*steps, **jobset)).settle()


def test_a_step_waits_for_all_of_its_dependencies():
    run = started(*chain(claim=True))
    assert (run.status.phase, run.status.conditions) == ("Initializing", None)
    assert run.complete("dataset-initializer").unfinished == ["model-initializer"]
    assert run.complete("model-initializer").unfinished == ["node"]
    assert (run.status.phase, run.status.conditions) == ("Training", None)
    assert run.complete("node").ending == COMPLETE


def test_a_ready_dependency():
    run = started(step("server"), step("node", after=[("server", "Ready")]))
    assert run.change("server", active=True).unfinished == ["server"]
    assert run.change("server", ready=True).unfinished == ["node", "server"]


def test_steps_behind_a_ready_trainer_count_as_ready():
    run = started(
        step("a"), step("node", after=["a"]), step("b", after=["node"]), step("c", after=["b"])
    )
    assert sum(run.change("a", ready=True).counts("ready").values()) == 1
    run.complete("a").change("node", active=True, ready=True)
    assert run.counts("ready") == {"a": 0, "node": 1, "b": 1, "c": 1}


def test_the_steps_that_follow_the_trainer_stay_ready_to_the_end():
    run = started(step("node"), step("b", after=["node"])).complete("node")
    assert run.counts("ready") == {"node": 0, "b": 1}


def test_a_failure_ends_the_other_jobs_and_is_final():
    run = started(*chain()).fail("model-initializer")
    assert (run.ending, list(run.jobs)) == (("Failed", "FailedJobs"), ["job-model-initializer-0"])
    run.jobs.clear()
    assert (run.suspend().suspend(False).ending, run.jobs) == (("Failed", "FailedJobs"), {})


def test_a_finished_step_does_not_run_again_when_its_job_is_deleted():
    run = started(*chain()).complete("dataset-initializer")
    run.jobs.clear()
    assert run.settle().unfinished == ["model-initializer"]
    assert run.counts("succeeded")["dataset-initializer"] == 1


@pytest.mark.parametrize(
    ("policy", "done"),
    [({"operator": "Any"}, True), ({"targetReplicatedJobs": ["a"]}, False), ({}, False)],
)
def test_success_policy(policy, done):
    run = started(step("a", replicas=2), step("node"), successPolicy=policy).complete("a")
    assert (run.ending == COMPLETE, run.unfinished == []) == (done, done)


def test_a_restart_spends_the_budget_and_spares_finished_steps():
    run = started(step("a"), step("node", after=["a"]), failurePolicy={"maxRestarts": 1})
    run.complete("a").fail("node")
    assert (run.status.restarts, run.jobs["job-node-0"].attempt, run.ending) == (1, 1, None)
    assert run.fail("node").ending == ("Failed", "ReachedMaxRestarts")
    assert [job.step for job in run.created if isinstance(job, JobState)] == ["a", "node", "node"]


@pytest.mark.parametrize(
    ("rule", "ending"),
    [
        ({"action": "FailJobSet"}, "FailJobSetFailurePolicyAction"),
        ({"action": "RestartJobSetAndIgnoreMaxRestarts"}, None),
        ({"action": "FailJobSet", "targetReplicatedJobs": ["a"]}, "ReachedMaxRestarts"),
        (
            {"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]},
            "ReachedMaxRestarts",
        ),
        (
            {"action": "FailJobSet", "onJobFailureMessagePatterns": ["(", "a+!"]},
            "FailJobSetFailurePolicyAction",
        ),
        ({"action": "FailJobSet", "onJobFailureMessagePatterns": ["(a+)+$"]}, "ReachedMaxRestarts"),
    ],
)
def test_failure_rules(rule, ending):
    run = started(step("a"), step("node"), failurePolicy={"rules": [rule]})
    run.fail("node", message=f"x{'a' * 60}!")
    assert run.ending == (ending and ("Failed", ending))


def test_suspend_and_resume():
    run = started(*chain(), job=train_job(suspend=True))
    assert [(c.type, c.status) for c in run.status.conditions] == [("Suspended", "True")]
    assert run.counts("suspended") == {"dataset-initializer": 1, "model-initializer": 1, "node": 0}
    assert run.suspend(False).status.conditions is None
    assert not any(job.suspended for job in run.jobs.values())


def test_the_deadline_starts_again_on_resume_and_spares_the_results():
    run = started(step("node", claim=True), job=train_job(activeDeadlineSeconds=10))
    assert run.wait(9).suspend().wait(100).suspend(False).wait(9).ending is None
    assert run.wait(1).ending == ("Failed", "DeadlineExceeded")
    assert (run.jobs, run.objects["Service"], list(run.claims)) == ({}, {}, ["initializer-job"])


def test_the_ttl_removes_jobs_and_scratch_claims():
    node = step("node", claim=True)
    container = node["template"]["spec"]["template"]["spec"]["containers"][0]
    container["volumeMounts"] = [*container["volumeMounts"], {"name": "tmp", "mountPath": "/t"}]
    policies = [{"templates": [claim("tmp")]}]
    run = started(node, ttlSecondsAfterFinished=5, volumeClaimPolicies=policies).complete("node")
    assert len(run.wait(4).jobs) == 1
    assert (run.wait(1).jobs, list(run.claims), run.ending) == ({}, ["initializer-job"], COMPLETE)


def test_an_earlier_namesakes_children_are_waited_out():
    run = Rehearsal(train_job(), runtime(step("node", claim=True)))
    old = {"owner_uid": "earlier", "owner_kind": "TrainJob"}
    run.claims["initializer-job"] = ClaimState(name="initializer-job", **old)
    run.jobs["job-node-0"] = JobState(name="job-node-0", step="node", complete=True, **old)
    assert (run.settle().status.reason, run.created) == ("WaitingForName", [])
    run.claims.clear()
    assert (run.settle().status.reason, run.ending) == ("WaitingForName", None)
    run.jobs.clear()
    run.facts["pods"] = [PodState(name="p", job="job-node-0", step="node", phase="Running")]
    assert (run.settle().status.reason, run.jobs) == ("WaitingForPod", {})
    run.facts.clear()
    assert run.settle().unfinished == ["node"]


@pytest.mark.parametrize(
    ("policy", "size", "reason"),
    [
        ("Retain", "1024Mi", "StepStarting"),
        ("Retain", "2Gi", "InvalidSpec"),
        ("Delete", "1Gi", "InvalidSpec"),
    ],
)
def test_a_templates_claim_that_exists_already(policy, size, reason):
    node = step("node", container={"volumeMounts": [{"name": "data", "mountPath": "/d"}]})
    policies = [{"templates": [claim("data")], "retentionPolicy": {"whenDeleted": policy}}]
    run = Rehearsal(train_job(), runtime(node, volumeClaimPolicies=policies))
    spec = claim("data", volumeName="pv", resources={"requests": {"storage": size}})["spec"]
    run.claims["data-job"] = ClaimState(name="data-job", spec=spec)
    assert run.settle().status.reason == reason


def test_a_message_hides_the_jobs_secrets():
    job = train_job(trainer={"env": [{"name": "MY_TOKEN", "value": "hunter2!"}]})
    run = Rehearsal(job, runtime())
    run.facts["refusal"] = Refusal(message="hunter2! and https://me:pw@proxy", permanent=True)
    assert run.settle().status.ending.message == "<hidden> and https://<hidden>@proxy"


EVENTS = st.lists(st.tuples(st.sampled_from("ccccfdst"), st.integers(0, 9)), max_size=25)


@settings(max_examples=60)
@given(EVENTS)
def test_in_any_order_of_events_steps_start_late_enough_and_once(events):
    steps = [*chain(), step("exporter", after=["node"])]
    run, done = started(*steps, failurePolicy={"maxRestarts": 2}), set()
    for event, choice in events:
        ending, created = run.ending, len(run.created)
        running = [job for job in run.jobs.values() if not job.finished and not job.suspended]
        if event == "c" and running:
            done.add(name := running[choice % len(running)].step)
            run.complete(name)
        elif event == "f" and running:
            run.fail(running[choice % len(running)].step)
        elif event == "d" and run.jobs:
            del run.jobs[list(run.jobs)[choice % len(run.jobs)]]
        run.suspend(event == "s")
        for job in run.created[created:]:
            needs = next(s.depends_on for s in run.plan.steps if s.name == job.step)
            assert job.step not in done
            assert {dependency.name for dependency in needs} <= done
        assert not ending or (run.ending, len(run.created)) == (ending, created)
        assert (run.ending == COMPLETE) == (len(done) == len(steps))


def test_after_a_resume_the_pod_group_counts_no_finished_step():
    run = started(step("a"), step("node"), pod_group={"coscheduling": {}}).complete("a")
    assert run.applied[0]["spec"]["minMember"] == 2
    assert run.suspend().suspend(False).applied[-1]["spec"]["minMember"] == 1


def test_a_job_is_active_until_its_suspension_is_confirmed():
    run = started(step("node"))
    run.job["spec"]["suspend"] = True
    assert run.decide().status.jobs_status[0].active == 1

    body = run.plan.steps[0].jobs[0]
    confirmed = {"conditions": [{"type": "Suspended", "status": "True"}]}
    for generation, status, active in ((1, {}, False), (2, {}, True), (2, confirmed, False)):
        metadata = body["metadata"] | {"uid": "a", "generation": generation}
        assert job_state(body | {"metadata": metadata, "status": status}).active is active
