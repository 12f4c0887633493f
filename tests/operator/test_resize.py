"""Changing `numNodes` on the real API server."""

import pytest

from shunter.training.catalogue import shipped_runtime
from tests.support.builders import runtime, step, train_job
from tests.support.cluster import NO_NODE
from tests.support.commands import eventually


def nodes(count):
    return {"trainer": {"numNodes": count}}


def test_a_suspended_job_takes_another_number_of_nodes(namespace):
    namespace.apply(runtime(step("node", pod=NO_NODE)), train_job())
    eventually(lambda: namespace.pods("node"))
    with pytest.raises(RuntimeError, match="only while suspend is true"):
        namespace.patch("job", **nodes(2))
    namespace.patch("job", suspend=True)
    namespace.patch("job", suspend=False, **nodes(2))  # at once, so the operator may miss it
    eventually(lambda: len(namespace.live_pods("node")) == 2)
    assert namespace.status()["restarts"] == 0
    assert namespace.status()["resumes"] == 1


def test_a_read_write_once_claim_keeps_a_job_on_one_node(namespace):
    namespace.apply(runtime(step("node", pod=NO_NODE, claim=True)), train_job(suspend=True))
    assert namespace.wait(phase="Suspended")["claim"]["singleNode"]
    with pytest.raises(RuntimeError, match="several nodes need a ReadWriteMany PVC"):
        namespace.patch("job", **nodes(2))


def test_a_read_write_once_claim_that_the_trainer_does_not_mount_is_no_obstacle(namespace):
    steps = [step("a", pod=NO_NODE, claim=True), step("node", pod=NO_NODE, after=["a"])]
    namespace.apply(runtime(*steps), train_job(**nodes(2)))
    namespace.finish("a")
    assert namespace.wait(phase="Training", seconds=30)["claim"]["singleNode"]


def test_a_count_that_does_not_divide_the_batch_can_be_mended(namespace):
    recipe = runtime() | {"spec": shipped_runtime("pretrain").manifest()["spec"]}
    recipe["metadata"]["labels"] = shipped_runtime("pretrain").metadata.labels
    trainer = {"numNodes": 2, "numProcPerNode": 1, "args": ["global_batch_size=8"]}
    namespace.apply(recipe, train_job(suspend=True, trainer=trainer))
    namespace.wait(phase="Suspended", reason="Suspended")
    namespace.patch("job", **nodes(3))
    assert "does not divide" in namespace.wait(phase="Suspended", reason="InvalidSpec")["message"]
    namespace.patch("job", **nodes(4))
    namespace.wait(phase="Suspended", reason="Suspended")
