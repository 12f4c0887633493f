"""Failures that the cluster causes do not count toward `shunter/max-restarts`."""

import pytest

from tests.sdk.lifecycle.world import PEER_ERROR, shipped, training
from tests.support.pods import report

# A survivor's error need not look like a peer error.
SURVIVOR = report(trouble="error", rank=0, activity="in step 8", message="NCCL timed out")
OWN_FAULT = {"trouble": "error", "rank": 1, "activity": "in step 8", "message": "CUDA error"}


@pytest.mark.parametrize("survivor_first", [False, True])
@pytest.mark.parametrize(
    "reason", ["EvictionByEvictionAPI", "PreemptionByScheduler", "TerminationByKubelet"]
)
def test_eviction_and_preemption(reason, survivor_first):
    world = training(max_restarts="0")
    if survivor_first:
        world.end(world.pod(0), message=SURVIVOR).settle()
        assert world.restarts == (0, 0)
        assert world.status.reason == "WaitingForPod"
    world.evict(world.pod(1), reason).settle()
    assert f"node-1 was disrupted ({reason}" in world.status.message
    assert len(world.trainers) == 1
    assert world.drain().restarts == (1, 0)
    assert len(world.trainers) == 2


@pytest.mark.parametrize("by_force", [False, True])
@pytest.mark.parametrize(
    "last_words", [None, PEER_ERROR, report(trouble="stopped", message="SIGTERM")]
)
def test_a_deleted_pod(last_words, by_force):
    world = training(max_restarts="0")
    if last_words:
        world.end(world.pod(0), message=last_words)
    (world.remove if by_force else world.terminate)(world.pod(1))
    assert world.drain().restarts == (1, 0)
    assert len(world.trainers) == 2


def test_a_lost_node_whose_survivor_fails_first():
    world = training(max_restarts="0")
    lost = world.pod(1)
    world.end(world.pod(0), message=SURVIVOR).wait(40)
    assert world.restarts == (0, 0)
    assert world.status.phase == "Training"
    world.lose_node(lost).settle()
    assert "the node of node-1 does not answer" in world.status.message
    assert len(world.wait(29).trainers) == 1
    assert len(world.wait(1).trainers) == 2
    assert world.restarts == (1, 0)


@pytest.mark.parametrize(
    ("pod_reason", "message", "exit_reason", "counted"),
    [
        ("OutOfnvidia.com/gpu", "Pod was rejected: no device", None, 0),
        ("Evicted", "Pod was rejected: The node had condition: [DiskPressure]", None, 0),
        ("UnexpectedAdmissionError", "no healthy device", "ContainerStatusUnknown", 0),
        ("", "", "Unknown", 0),
        ("Evicted", "Usage of EmptyDir volume exceeds the limit", "ContainerStatusUnknown", 1),
        ("DeadlineExceeded", "Pod was active on the node longer than allowed", None, 1),
    ],
)
def test_what_the_kubelet_says_of_a_failed_pod(pod_reason, message, exit_reason, counted):
    world = training(nodes=1)
    if exit_reason:
        world.end(world.pod(), 137, reason=exit_reason)
    world.pod()["status"] |= {"phase": "Failed", "reason": pod_reason, "message": message}
    assert world.drain().restarts == (1, counted)


def test_a_pod_stuck_terminating_is_given_up_after_its_grace_period():
    world = training(nodes=1)
    stuck = world.pod()
    world.terminate(stuck).settle()
    assert (world.decision.wake_at - world.now).total_seconds() == 315
    assert list(world.wait(314).pods.values())[-1] == stuck
    assert len(world.trainers) == 1
    assert stuck not in world.wait(1).pods.values()
    assert len(world.trainers) == 2
    assert world.restarts == (1, 0)


def test_a_lasting_fault_is_not_excused_by_an_eviction():
    world = training()
    world.evict(world.pod(1)).crash(0, trouble="lasting", message="the loss is nan")
    assert world.status.phase == "Failed"


def test_a_culprit_that_ends_after_its_peer_is_still_the_cause():
    world = training()
    world.end(world.pod(0), message=PEER_ERROR).settle()
    world.end(world.pod(1), message=report(**OWN_FAULT)).settle()
    assert world.restarts == (1, 1)
    assert world.causes == ["node-1 failed: rank 1, in step 8: CUDA error"]


def test_peer_errors_without_a_cause_do_not_restart_for_ever():
    world = training(max_restarts="1")
    while not world.status.ending:
        assert world.status.restarts < 10
        world.end(world.pod(0), message=PEER_ERROR).drain().wait(300)
    assert world.restarts == (6, 1)
    assert world.status.reason == "ReachedMaxRestarts"


def test_a_failed_job_waits_for_the_updates_of_its_pods():
    world = training()
    body, before = world.view()
    world.end(world.pod(1), message=report(**OWN_FAULT)).follow_pods()
    before.jobs.update(world.jobs)
    status = world.decide((body, before)).status
    assert status.restarts == 0
    assert status.reason == "WaitingForPod"


@pytest.mark.parametrize(
    ("policy", "restarts", "reason"),
    [
        ({"maxRestarts": 0}, (0, 0), "ReachedMaxRestarts"),
        ({"maxRestarts": 1}, (1, 1), "StepStarting"),
        ({"rules": [{"action": "FailJobSet"}]}, (0, 0), "FailJobSetFailurePolicyAction"),
    ],
)
def test_a_runtimes_failure_policy_wins(policy, restarts, reason):
    runtime = shipped()
    runtime["spec"]["template"]["spec"]["failurePolicy"] = policy
    runtime["metadata"]["annotations"] = {"shunter/max-restarts": "5"}
    world = training(runtime=runtime)
    world.evict(world.pod(1)).drain()
    assert world.restarts == restarts
    assert world.status.reason == reason


def on_node(world, node):
    pod = world.pod(1)
    pod["spec"] = pod["spec"] | {"nodeName": node}
    return pod


def avoided(world):
    affinity = world.trainers[-1]["spec"]["template"]["spec"].get("affinity", {})
    terms = affinity.get("nodeAffinity", {}).get(
        "preferredDuringSchedulingIgnoredDuringExecution", []
    )
    return [field["values"] for term in terms for field in term["preference"]["matchFields"]]


def test_a_node_that_fails_twice_is_avoided():
    world = training()
    for step, node in enumerate(["bad", "other"]):
        on_node(world, node)
        world.crash(1, **OWN_FAULT, step=step, stepped=True)
    assert avoided(world) == []
    world.lose_node(on_node(world, "bad")).end(world.pod(0), message=SURVIVOR)
    assert world.drain().status.failed_nodes == ["bad", "other", "bad"]
    assert avoided(world) == [["bad"]]


def test_a_node_is_not_blamed_for_an_eviction_or_a_stall():
    world = training()
    world.evict(on_node(world, "good")).drain()
    on_node(world, "good")
    assert world.crash(1, trouble="stalled", message="no progress").restarts == (2, 1)
    assert world.status.failed_nodes is None
