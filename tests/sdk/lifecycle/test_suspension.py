"""Suspending a run, and changing its number of nodes."""

import pytest

from shunter.protocol.termination import ATTEMPT_VARIABLE
from tests.sdk.lifecycle.world import shipped, starting, training
from tests.support.builders import runtime, step
from tests.support.pods import report


def started(world):
    """Each trainer's nodes, and the number by which it shuts the earlier ones out."""

    def attempt(job):
        variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
        return next(int(v["value"]) for v in variables if v["name"] == ATTEMPT_VARIABLE)

    return [(job["spec"]["parallelism"], attempt(job)) for job in world.trainers]


def active(world):
    return sum(step.active for step in world.status.jobs_status)


def pretraining():
    return training(runtime=shipped("pretrain"), args=["global_batch_size=8"])


def test_a_suspension_waits_for_the_save_and_is_no_restart():
    world = training().edit(suspend=True).settle()
    assert active(world) == 1
    world.crash(trouble="stopped", step=7, checkpoint=7, lost_steps=0)
    assert active(world) == 0
    assert world.status.checkpoint == 7
    world.edit(nodes=1).settle().edit(suspend=False).settle()
    assert started(world) == [(2, 0), (1, 1)]
    assert world.restarts == (0, 0)


def test_a_resize_whose_suspension_went_unseen_still_happens():
    world = training().edit(nodes=3).settle()
    assert started(world) == [(2, 0)]
    assert started(world.drain()) == [(2, 0), (3, 1)]
    assert world.restarts == (0, 0)


@pytest.mark.parametrize("seen", [True, False], ids=["seen", "unseen"])
@pytest.mark.parametrize("resumed", [True, False], ids=["resumed", "suspended"])
def test_a_count_that_does_not_divide_holds_the_job_until_it_is_mended(seen, resumed):
    world = pretraining().edit(suspend=True)
    if seen:
        world.settle()
    status = world.edit(nodes=3, suspend=not resumed).drain().status
    assert status.phase == "Suspended"
    assert status.reason == "InvalidSpec"
    assert active(world) == 0
    assert "global_batch_size=8 does not divide among 3" in status.message
    assert ("with spec.suspend true" in status.message) == resumed
    assert started(world.edit(nodes=4, suspend=False).settle()) == [(2, 0), (4, 1)]


def test_a_job_that_was_never_valid_fails():
    world = starting(nodes=3, runtime=shipped("pretrain"), args=["global_batch_size=8"])
    assert world.status.phase == "Failed"
    assert world.status.reason == "InvalidSpec"


def test_a_suspension_does_not_wait_for_a_verdict():
    world = starting(runtime=runtime(step("a"), step("node")), max_restarts="1")
    world.end(world.pod(0), message=report(trouble="killed")).settle()
    world.edit(suspend=True).settle()
    assert world.jobs["job-a-0"].suspended
    assert world.restarts == (0, 0)
    assert world.drain().restarts == (1, 1)
    assert world.status.phase == "Suspended"
    assert "Resumed" not in [event.reason for event in world.events]
