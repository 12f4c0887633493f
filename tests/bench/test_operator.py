"""What the benchmark counts, on a few jobs. Its times are for `make bench` alone."""

import asyncio

from hack.bench.operator import contenders, scale
from hack.bench.operator.control_plane import empty_control_plane
from hack.bench.operator.driver import driving
from tests.support.commands import eventually

JOBS = 20


async def complete_jobs(plane):
    async with driving(plane) as driver:
        await driver.run(JOBS - 1)  # and the one that warms up


def writes_for_jobs(plane):
    before = plane.writes()
    asyncio.run(complete_jobs(plane))
    eventually(lambda: (plane.writes() - before)["events"] >= JOBS)
    return plane.writes() - before


def test_a_job_costs_at_most_twelve_writes_and_a_finished_one_none():
    with empty_control_plane() as plane:
        with contenders.shunter(plane):
            writes = writes_for_jobs(plane)
        once = ["services", "persistentvolumeclaims", "events"]
        assert [writes[name] for name in [*once, "jobs"]] == [JOBS, 2 * JOBS, JOBS, 3 * JOBS]
        assert 3 * JOBS <= writes["trainjobs/status"] <= 4 * JOBS
        assert JOBS <= writes["configmaps"] <= JOBS + 1  # and the namespace's copy of the CA
        drivers = {"clustertrainingruntimes", "trainjobs", "jobs/status"}
        assert writes.keys() - drivers - {"secrets"} == {
            *once,
            *("jobs", "trainjobs/status", "configmaps"),
        }
        assert scale.restart(plane)[scale.RESTART_WRITES] == 0


def test_the_bare_client_makes_the_same_objects():
    with empty_control_plane() as plane, contenders.bare_client(plane):
        writes = writes_for_jobs(plane)
    made = ["configmaps", "services", "persistentvolumeclaims", "jobs", "trainjobs/status"]
    assert [writes[name] / JOBS for name in made] == [1, 1, 2, 3, 3]
