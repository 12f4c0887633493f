import pytest

from shunter.lifecycle.failure import job_error
from shunter.lifecycle.observed import Exit, JobState, PodState, pod_state

JOB = JobState(name="job-node-0", step="node")
TRACEBACK = "Traceback (most recent call last):\n  File x\n"


def launcher(code):
    return (
        "E0101 10:00:00.000000 7 torch/distributed/elastic/multiprocessing/api.py:1] "
        f"failed (exitcode: {code}) local_rank: 0\n{TRACEBACK}"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\n"
    )


def pod(log="", index=0, code=1, **exit):
    ended = Exit(container="node", code=code, **exit)
    return PodState(
        name="p", job=JOB.name, step="node", index=index, phase="Failed", exit=ended, log=log
    )


@pytest.mark.parametrize(
    ("failed", "expected"),
    [
        (pod("a\nshunter: error: row 3 is bad\n" + launcher(1)), "row 3 is bad"),
        (pod(f"{TRACEBACK}[rank1]: ValueError: no\n" + launcher(1)), "ValueError: no"),
        (pod("KeyError: handled\nstep 9\n" + launcher(-9)), "killed by SIGKILL, after: step 9"),
        (
            pod(f"{TRACEBACK}torch.distributed.DistStoreError: timed out"),
            "torch.distributed.DistStoreError: timed out",
        ),
        (pod("\x1b[31mno such file\x1b[0m\n\n", code=2), "exit code 2, after: no such file"),
        (pod(code=3), "exit code 3"),
        (pod("noise", message="own\nwords"), "own words"),
        (
            pod(code=137, reason="OOMKilled"),
            "it ran out of memory; raise its memory limit or lower batch_size",
        ),
    ],
)
def test_the_steps_own_error(failed, expected):
    assert job_error(JOB, [failed]) == f"node failed: {expected}"


def test_a_peers_echo_is_not_the_cause():
    echo = pod("RuntimeError: Connection closed by peer", time="1")
    assert (
        job_error(JOB, [echo, pod("OSError: disk", index=1, time="2")])
        == "node-1 failed: OSError: disk"
    )


def test_a_sidecars_exit_is_not_the_pods():
    def ended(name, code):
        return [{"name": name, "state": {"terminated": {"exitCode": code}}}]

    body = {
        "metadata": {"name": "p", "uid": "u"},
        "spec": {"initContainers": [{"name": "proxy", "restartPolicy": "Always"}]},
        "status": {
            "initContainerStatuses": ended("proxy", 143),
            "containerStatuses": ended("node", 1),
        },
    }
    assert pod_state(body).exit.container == "node"
