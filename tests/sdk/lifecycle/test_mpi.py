"""An MPI job's workers serve its launcher."""

from tests.sdk.lifecycle.world import shipped, starting


def launched():
    return starting(3, shipped("deepspeed-distributed")).change("node", ready=True)


def test_the_launcher_waits_for_the_workers_which_go_when_it_is_done():
    world = starting(3, shipped("deepspeed-distributed"))
    assert world.unfinished == ["node"]
    world.change("node", ready=True).complete("launcher").drain()
    assert world.status.phase == "Complete"
    assert list(world.jobs) == ["job-launcher-0"]
    assert world.counts("succeeded") == {"node": 1, "launcher": 1}


def test_workers_that_exit_with_0_when_they_are_evicted_come_back():
    world = launched()
    for pod in (world.pod(0), world.pod(1)):
        world.end(pod, 0)
    assert world.drain().restarts == (1, 0)
    assert world.unfinished == ["node"]


def test_one_node_can_become_three():
    world = starting(1, shipped("deepspeed-distributed"))
    assert world.unfinished == ["launcher"]
    world.suspend().edit(nodes=3).suspend(False)
    assert world.jobs["job-node-0"].size == 2


def test_a_lost_worker_is_the_clusters_fault_even_if_the_launcher_fails_first():
    world = launched()
    world.evict(world.pod(1)).end(world.pod(step="launcher"), log="lost a daemon").drain()
    assert world.restarts == (1, 0)
    assert world.unfinished == ["node"]


def test_an_error_of_the_code_ends_the_job_with_its_message():
    world = launched()
    world.end(world.pod(step="launcher"), log="ValueError: no such file").drain()
    assert world.status.phase == "Failed"
    assert "ValueError: no such file" in world.status.message
