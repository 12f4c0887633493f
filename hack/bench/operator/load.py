"""What 1,000 TrainJobs at once, and one alone, cost a contender."""

import asyncio
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

import psutil

from hack.bench.operator.contenders import Processes
from hack.bench.operator.control_plane import ControlPlane, empty_control_plane
from hack.bench.operator.driver import DRIVERS_WRITES, driving
from hack.bench.report import Metrics, Row

JOBS = 1000
_JOBS_ALONE, _PAUSE_SECONDS, _SETTLING_SECONDS = 21, 0.15, 1
ALL = Row(f"All {JOBS:,} complete", "s", 1)
ALONE = Row("One job alone, submit to complete", "ms")
WRITES = Row("API writes per job", digits=1)
MEMORY = Row("Peak memory", "MiB")
OWN_CPU = Row("CPU per job, its own", "ms", 1)
SERVER_CPU = Row("CPU per job, the API server's and etcd's", "ms", 1)
ROWS = [ALL, ALONE, WRITES, MEMORY, OWN_CPU, SERVER_CPU]

Contender = Callable[[ControlPlane], AbstractContextManager[Processes]]


def measure(contender: Contender) -> Metrics:
    with empty_control_plane() as plane, contender(plane) as processes:
        return asyncio.run(_measure(plane, processes))


async def _measure(plane: ControlPlane, processes: Processes) -> Metrics:
    async with driving(plane) as driver:
        alone = []
        for _ in range(_JOBS_ALONE):
            await asyncio.sleep(_PAUSE_SECONDS)
            alone.append(await driver.run(1))
        await asyncio.sleep(_SETTLING_SECONDS)
        writes = plane.writes()
        own, servers = cpu_seconds(processes), cpu_seconds(plane.processes())
        seconds = await driver.run(JOBS)
        await asyncio.sleep(_SETTLING_SECONDS)  # for the work that follows the last status
        return {
            ALL.label: seconds,
            ALONE.label: 1000 * median(alone),
            OWN_CPU.label: 1000 * (cpu_seconds(processes) - own) / JOBS,
            SERVER_CPU.label: 1000 * (cpu_seconds(plane.processes()) - servers) / JOBS,
            WRITES.label: (plane.writes() - writes).total() / JOBS - DRIVERS_WRITES,
            MEMORY.label: peak_mebibytes(processes),
        }


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def peak_mebibytes(processes: Iterable[psutil.Process]) -> float:
    """The kernel's own high-water mark, which misses no spike."""
    statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", statuses))) / 1024
