"""Shunter alone: ten times the jobs, then nothing to do, unrelated pods and a restart."""

import asyncio
import time

import psutil

from hack.bench.operator.contenders import log_of, operator
from hack.bench.operator.control_plane import ROOT, ControlPlane, empty_control_plane
from hack.bench.operator.driver import Driver, driving
from hack.bench.operator.load import JOBS, peak_mebibytes
from hack.bench.report import Metrics, Row
from shunter_operator.kinds import POD, Kind

MANY_JOBS, _PODS, _IDLE_SECONDS = 10 * JOBS, 2000, 15
TIME_FEW = Row(f"Time per job, {JOBS:,} at once", "ms", 1)
TIME_MANY = Row(f"Time per job, {MANY_JOBS:,} at once", "ms", 1)
MEMORY_FEW = Row(f"Memory added per job, {JOBS:,} at once", "KiB", 1)
MEMORY_MANY = Row(f"Memory added per job, {MANY_JOBS:,} at once", "KiB", 1)
PEAK = Row(f"Peak memory with {MANY_JOBS:,}", "MiB")
IDLE_WRITES = Row(f"Writes in {_IDLE_SECONDS} idle seconds, the Lease aside")
IDLE_CPU = Row("CPU while idle", "% of a core", 1)
PODS_CPU = Row(f"CPU while others create {_PODS:,} pods", "% of a core", 1)
READY = Row(f"Restart over {MANY_JOBS:,} finished jobs: ready after", "s", 1)
RESTART_WRITES = Row("Its writes, the Lease aside")
ROWS = [TIME_FEW, TIME_MANY, MEMORY_FEW, MEMORY_MANY, PEAK, IDLE_WRITES, IDLE_CPU, PODS_CPU]
ROWS += [READY, RESTART_WRITES]


def measure() -> Metrics:
    with empty_control_plane() as plane:
        plane.install_definitions("-k", ROOT / "manifests/crds")
        with operator(plane) as process:
            time_few, memory_few = asyncio.run(_per_job(plane, process, JOBS))
    with empty_control_plane() as plane:
        plane.install_definitions("-k", ROOT / "manifests/crds")
        with operator(plane) as process:
            time_many, memory_many = asyncio.run(_per_job(plane, process, MANY_JOBS))
            figures = {TIME_FEW: time_few, MEMORY_FEW: memory_few, TIME_MANY: time_many}
            figures |= {MEMORY_MANY: memory_many, PEAK: peak_mebibytes([process])}
            figures |= _idle(plane, process) | asyncio.run(_other_pods(plane, process))
        figures |= restart(plane)
    return {row.label: value for row, value in figures.items()}


async def _per_job(plane: ControlPlane, process: psutil.Process, jobs: int) -> tuple[float, float]:
    async with driving(plane) as driver:
        before = peak_mebibytes([process])
        seconds = await driver.run(jobs)
    return 1000 * seconds / jobs, 1024 * (peak_mebibytes([process]) - before) / jobs


def _idle(plane: ControlPlane, process: psutil.Process) -> dict[Row, float]:
    _await_rest(process)
    writes = plane.writes()
    share = process.cpu_percent(_IDLE_SECONDS)
    return {IDLE_CPU: share, IDLE_WRITES: (plane.writes() - writes).total()}


async def _other_pods(plane: ControlPlane, process: psutil.Process) -> dict[Row, float]:
    spec = {"containers": [{"name": "web", "image": "localhost/web:bench"}]}
    pods = ({"metadata": {"name": f"web-{number}"}, "spec": spec} for number in range(_PODS))
    async with plane.connected() as api:
        driver = Driver(api)
        await driver.create(Kind("v1", "ServiceAccount"), [{"metadata": {"name": "default"}}])
        process.cpu_percent()
        await driver.create(POD, pods)
        return {PODS_CPU: process.cpu_percent()}


def restart(plane: ControlPlane) -> dict[Row, float]:
    writes, started = plane.writes(), time.perf_counter()
    with operator(plane) as process:
        while "ready" not in log_of(plane, "operator").read_text():
            if process.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("the operator did not start")
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        _await_rest(process)
        return {READY: seconds, RESTART_WRITES: (plane.writes() - writes).total()}


def _await_rest(process: psutil.Process) -> None:
    """Until it has been through its queue."""
    while process.cpu_percent(2) > 5:
        pass
