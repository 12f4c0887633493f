"""Whether a PVC would go with its job, at each point of the job's life."""

import json
from dataclasses import replace

import pytest

from shunter.api.status import TrainJobStatus
from shunter.lifecycle.actions import Create, PatchPvc, SuspendJob
from shunter.lifecycle.retention import EXPORTED_PREFIX
from tests.sdk.lifecycle.world import World, shipped, starting, training
from tests.support.builders import runtime, step, train_job

NAME = "initializer-job"
EXPORT = {"export_to": "s3://bucket/model"}


def is_owned(world):
    return "ownerReferences" in world.claims[NAME]["metadata"]


def failed(**report):
    return training(nodes=1).crash(trouble="lasting", message="bad", **report)


def finished(**annotations):
    return training(**annotations).complete("node", "exporter")


@pytest.mark.parametrize(
    ("world", "goes"),
    [
        pytest.param(starting, True, id="downloading"),
        pytest.param(lambda: starting().edit(suspend=True).drain(), True, id="suspended-early"),
        pytest.param(training, False, id="training"),
        pytest.param(lambda: training().edit(suspend=True).drain(), False, id="suspended"),
        pytest.param(finished, False, id="complete"),
        pytest.param(lambda: training(**EXPORT).complete("node"), False, id="exporting"),
        pytest.param(lambda: finished(**EXPORT), True, id="exported"),
        pytest.param(lambda: finished(keep_claim="true", **EXPORT), False, id="keep-true"),
        pytest.param(lambda: finished(keep_claim="false"), True, id="keep-false"),
        pytest.param(lambda: failed(step=7, checkpoint=5, lost_steps=2), False, id="failed"),
        pytest.param(lambda: failed(step=2, lost_steps=2), True, id="failed-unsaved"),
        pytest.param(failed, False, id="failed-without-a-count"),
    ],
)
def test_a_pvc_goes_with_its_job_only_if_nothing_is_lost(world, goes):
    assert is_owned(world()) is goes


def test_the_pvc_is_released_before_the_trainer_is_created():
    world = starting().complete("dataset-initializer", "model-initializer")
    world.end(world.pod(step="prepare"), 0).follow_pods()
    assert [type(action) for action in world.decide().actions] == [PatchPvc, Create]


def test_a_trainer_that_starts_at_once_never_owns_its_pvc():
    world = World(train_job(), runtime(step("node", claim=True)))
    made = [a.manifest for a in world.decide().actions if isinstance(a, Create)]
    (claim,) = (m for m in made if m["kind"] == "PersistentVolumeClaim")
    assert "ownerReferences" not in claim["metadata"]
    assert world.settle().status.phase == "Training"


@pytest.mark.parametrize(
    "annotation", [{"shunter/keep-claim": "false"}, {f"{EXPORTED_PREFIX}uid": "s3://b/m"}]
)
def test_a_finished_jobs_pvc_follows_a_later_annotation_and_back(annotation):
    world = finished()
    world.job["metadata"]["annotations"] = annotation
    assert is_owned(world.settle())
    world.job["metadata"]["annotations"] = {}
    assert not is_owned(world.settle())


def test_a_runtimes_setting_outlasts_the_ending():
    recipe = shipped()
    recipe["metadata"]["annotations"] = {"shunter/keep-claim": "false"}
    assert is_owned(finished(runtime=recipe))


@pytest.mark.parametrize("labels", [{"shunter/shared": "true"}, {"shunter/retained": "by-request"}])
def test_a_pvc_that_is_shared_or_was_kept_by_hand_is_not_taken_back(labels):
    world = training(**EXPORT)
    world.act(PatchPvc(NAME, {"labels": labels}))
    assert not is_owned(world.complete("node", "exporter"))


def test_a_job_that_ended_before_statuses_named_the_contents_is_protected():
    world = finished(keep_claim="false")
    world.job["metadata"]["annotations"] = {}
    stored = world.status.manifest()
    stored["claim"] = {"name": NAME, "created": True}
    world.status = TrainJobStatus.model_validate(stored)
    assert not is_owned(world.settle())


def record_of(world):
    (text,) = world.claims[NAME]["metadata"]["annotations"].values()
    return text


def test_a_copy_of_an_exported_job_does_not_count_as_exported():
    world = finished()
    world.job["metadata"]["annotations"] = {f"{EXPORTED_PREFIX}another": "s3://b/m"}
    assert not is_owned(world.settle())


def test_the_record_on_the_pvc_follows_the_job_and_has_no_credential():
    world = training(args=["epochs=2"])
    world.job["spec"]["trainer"]["env"] = [{"name": "API_KEY", "value": "hunter2!"}]
    world.job["metadata"]["annotations"] = {"shunter/keep-claim": "true"}
    job = json.loads(text := record_of(world.settle()))["job"]
    assert job["spec"]["trainer"]["args"] == ["epochs=2"]
    assert job["metadata"]["annotations"] == {"shunter/keep-claim": "true"}
    assert "hunter2" not in text


def test_a_users_own_command_is_not_recorded():
    job = train_job(trainer={"command": ["train"], "args": ["--password", "hunter2!"]})
    assert "hunter2" not in record_of(World(job, runtime(step("node", claim=True))).settle())


def test_a_long_spec_is_not_recorded():
    job = train_job(annotations={"client.shunter/note": "x" * 100_000})
    assert len(record_of(World(job, runtime(step("node", claim=True))).settle())) < 1000


def test_a_stop_does_not_wait_for_the_pvc():
    world = training(keep_claim="false").edit(suspend=True)
    world.job["metadata"]["annotations"] = {}
    assert [type(action) for action in world.decide().actions] == [SuspendJob, PatchPvc]


@pytest.mark.parametrize("fate", ["terminating", "gone", "replaced"])
def test_a_pvc_that_is_deleted_mid_run_ends_the_job(fate):
    world = training(checkpoints_to="s3://bucket/mirror")
    states = world.pvcs
    if fate == "gone":
        del states[NAME]
    else:
        change = {"terminating": True} if fate == "terminating" else {"uid": "another"}
        states[NAME] = replace(states[NAME], **change)
    assert world.drain().status.reason == "ClaimLost"
    assert "shunter/resume-from: s3://bucket/mirror" in world.status.message
    assert (fate == "gone") is (NAME not in states)


def test_a_last_step_may_finish_on_a_deleted_pvc_but_the_results_are_not_claimed():
    world = World(train_job(), runtime(step("node", claim=True))).settle()
    states = world.pvcs
    states[NAME] = replace(states[NAME], terminating=True)
    assert world.settle().status.phase == "Training"
    assert world.complete("node").status.reason == "ClaimLost"


def test_an_export_does_not_release_the_pvc_of_a_users_own_code():
    world = World(train_job(), runtime(step("node", claim=True))).settle().complete("node")
    world.job["metadata"]["annotations"] = {f"{EXPORTED_PREFIX}uid": "s3://b/m"}
    assert not is_owned(world.settle())
