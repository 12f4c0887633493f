"""The writes that the benchmark counts, on a few jobs. Only `make bench` measures times."""

import asyncio

import pytest

from hack.bench.operator import contenders, scale
from hack.bench.operator.control_plane import empty_control_plane
from hack.bench.operator.driver import driving
from tests.support.commands import eventually

JOBS = 8
PER_JOB = {"configmaps": 1, "services": 1, "persistentvolumeclaims": 2, "jobs": 3, "events": 1}
DRIVERS = {"clustertrainingruntimes", "trainjobs", "jobs/status"}


async def complete_jobs(plane):
    async with driving(plane) as driver:
        await driver.run(JOBS - 1)  # and the one that warms up


def writes_for_jobs(plane):
    before = plane.writes()
    asyncio.run(complete_jobs(plane))
    eventually(lambda: (plane.writes() - before)["events"] >= JOBS)
    return {name: n for name, n in (plane.writes() - before).items() if name not in DRIVERS}


def test_a_job_costs_eleven_or_twelve_writes_and_a_finished_one_none():
    with empty_control_plane() as plane:
        with contenders.shunter(plane):
            writes = writes_for_jobs(plane)
        writes.pop("secrets", None)  # the CA
        writes["configmaps"] -= 1  # the namespace's copy of it
        # One more if the two initializers' completions are seen in separate passes.
        assert 3 * JOBS <= writes.pop("trainjobs/status") <= 4 * JOBS
        assert writes == {name: count * JOBS for name, count in PER_JOB.items()}
        assert scale.restart(plane)[scale.RESTART_WRITES] == 0


@pytest.mark.acceptance
def test_the_bare_client_makes_the_same_writes():
    with empty_control_plane() as plane, contenders.bare_client(plane):
        writes = writes_for_jobs(plane)
    assert writes.pop("trainjobs/status") == 3 * JOBS
    assert writes == {name: count * JOBS for name, count in PER_JOB.items()}
