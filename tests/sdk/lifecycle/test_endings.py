"""What an ending says and to whom, and pods that would never end by themselves."""

from datetime import timedelta

import pytest

from shunter.api.status import timestamp
from shunter.lifecycle.actions import StopPod
from shunter.lifecycle.status import public_message
from tests.sdk.lifecycle.world import World, training
from tests.support.builders import WORKSPACE, runtime, step, train_job
from tests.support.pods import report

SECRET = {"envFrom": [{"secretRef": {"name": "keys"}}]}


def beside(code, mounts=(), **options):
    node = step("node", claim="pod" not in options, **options)
    other = {"name": "proxy", "image": "proxy", "volumeMounts": list(mounts)}
    node["template"]["spec"]["template"]["spec"]["containers"].append(other)
    world = World(train_job(), runtime(node)).settle()
    ended = {"terminated": {"exitCode": code, "finishedAt": timestamp(world.now)}}
    states = [{"name": "node", "state": ended}, {"name": "proxy", "state": {"running": {}}}]
    world.pod()["status"]["containerStatuses"] = states
    return world


def test_a_trainer_that_succeeds_beside_another_container_completes_and_keeps_its_log():
    world = beside(0).settle()
    assert world.status.reason == "WaitingForPod"
    assert '"proxy"' in world.status.message
    assert world.wait(10).status.phase == "Complete"
    assert world.pod()["status"]["reason"] == "DeadlineExceeded"


def test_a_container_that_can_read_the_results_gets_time_to_upload_them():
    world = beside(0, [WORKSPACE]).wait(1700)
    assert world.status.reason == "WaitingForPod"
    assert world.wait(100).status.phase == "Complete"


def test_a_container_that_may_hold_the_only_copy_is_not_stopped():
    mounts = [{"name": "out", "mountPath": "/out"}]
    pod = {"volumes": [{"name": "out", "emptyDir": {}}]}
    world = beside(0, mounts, pod=pod, container={"volumeMounts": mounts}).wait(86_400)
    assert world.status.reason == "WaitingForPod"
    assert world.pod()["status"]["phase"] == "Running"
    assert world.complete("node").status.phase == "Complete"


def test_a_container_that_is_never_stopped_does_not_delay_the_stop_of_another():
    mounts = [{"name": "out", "mountPath": "/out"}]
    pod = {"volumes": [{"name": "out", "emptyDir": {}}]}
    steps = [step("aside", pod=pod, container={"volumeMounts": mounts}), step("node")]
    for each, shared in zip(steps, (mounts, []), strict=True):
        other = {"name": "proxy", "image": "proxy", "volumeMounts": shared}
        each["template"]["spec"]["template"]["spec"]["containers"].append(other)
    world = World(train_job(), runtime(*steps)).settle()
    ended = {"terminated": {"exitCode": 0, "finishedAt": timestamp(world.now)}}
    for name in ("aside", "node"):
        states = [{"name": name, "state": ended}, {"name": "proxy", "state": {"running": {}}}]
        world.pod(step=name)["status"]["containerStatuses"] = states
    assert world.decide().wake_at == world.now + timedelta(seconds=10)


def test_a_job_that_kubernetes_would_retry_is_deleted_and_not_stopped():
    world = beside(0, job={"backoffLimit": 3}).wait(10)
    assert world.status.phase == "Complete"
    assert world.jobs == {}


def test_a_trainer_that_fails_beside_another_container_is_the_cause():
    world = beside(3)
    assert StopPod in map(type, world.decide().actions)
    assert world.settle().status.reason == "FailedJobs"
    assert "node failed: exit code 3" in world.status.message


@pytest.mark.parametrize(
    ("log", "message", "kept"),
    [
        ("connecting with hunter2!", "", "exit code 1"),
        ("ValueError: bad key hunter2!", "", "ValueError"),
        ("hunter2!", "out of data", "out of data"),
        ("hunter2!\nshunter: error: the model is gated", "", "the model is gated"),
    ],
)
def test_the_log_of_a_pod_with_secrets_is_not_quoted(log, message, kept):
    world = World(train_job(), runtime(step("node", container=SECRET))).settle()
    status = world.end(world.pod(), message=message, log=log).settle().status
    assert f"node failed: {kept}" in status.message
    assert "hunter2" not in status.model_dump_json()


@pytest.mark.parametrize("restarts", ["0", "3"])
def test_no_log_is_quoted_to_the_readers_of_events(restarts):
    job = train_job(annotations={"shunter/max-restarts": restarts}, activeDeadlineSeconds=5)
    world = World(job, runtime(step("node"))).settle()
    for _ in range(2):
        if not world.status.ending:
            world.end(world.pod(), log="a private line").drain()
    world.wait(5)
    assert any("private" in event.message for event in world.events)
    assert not any(
        "private" in public_message(event.reason, event.message) for event in world.events
    )


@pytest.mark.parametrize(("last", "is_worse"), [(86.0, True), (4.3001, False), (2.0, False)])
def test_a_run_that_got_worse_says_so_with_both_figures(last, is_worse):
    world = training(nodes=1)
    losses = report(step=9, first_held_out_loss=4.3, last_held_out_loss=last)
    status = world.end(world.pod(), 0, losses).settle().complete("exporter").status
    assert status.phase == "Complete"
    assert bool(status.warning) is is_worse
    assert ("from 4.3 to 86" in status.conditions[0].message) is is_worse


def test_a_last_loss_that_is_not_finite_is_worse():
    world = training(nodes=1)
    world.end(world.pod(), 0, report(step=9, first_held_out_loss=4.3)).settle()
    assert "not finite" in world.status.warning
