"""Submits TrainJobs, completes each Job as it appears, and times them."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from itertools import count
from pathlib import Path

import aiohttp
import yaml

from hack.bench.operator.control_plane import ControlPlane
from shunter.api.base import Manifest
from shunter_operator.api_server import ApiError, ApiServer
from shunter_operator.kinds import BY_NAME, JOB, TRAINJOB, Kind

RUNTIME, TRAIN_JOB = yaml.safe_load_all(Path(__file__).with_name("workload.yaml").read_text())
NAMESPACE = TRAIN_JOB["metadata"]["namespace"]
DRIVERS_WRITES = 4
"""For each TrainJob: itself, and the status of three Jobs."""
_CONNECTIONS, _START_SECONDS, _SECONDS_A_JOB, _RETRY_SECONDS = 8, 60, 1, 0.5
_TIME = "2026-01-01T00:00:00Z"
_COMPLETE = {
    "startTime": _TIME,
    "completionTime": _TIME,
    "succeeded": 1,
    "completedIndexes": "0",
    "conditions": [
        {"type": kind, "status": "True", "lastTransitionTime": _TIME}
        for kind in ("SuccessCriteriaMet", "Complete")
    ],
}


class Driver:
    def __init__(self, api: ApiServer) -> None:
        self._api = api
        self._numbers = count()
        self._new_jobs: asyncio.Queue[str] = asyncio.Queue()
        self._ends: dict[str, asyncio.Future[None]] = {}

    async def warm_up(self) -> None:
        """Outlasts webhooks that do not answer yet."""
        async with asyncio.timeout(_START_SECONDS):
            runtimes = BY_NAME[RUNTIME["kind"]].path(None)
            await _until_admitted(lambda: self._api.request("POST", runtimes, RUNTIME))
            await _until_admitted(lambda: self.run(1))

    async def run(self, jobs: int) -> float:
        """Seconds from the first submission to the last Complete."""
        names = [f"job-{next(self._numbers):05}" for _ in range(jobs)]
        self._ends = {name: asyncio.get_running_loop().create_future() for name in names}
        started = time.perf_counter()
        async with asyncio.timeout(_START_SECONDS + jobs * _SECONDS_A_JOB):
            metadata = ({"metadata": {"name": name}} for name in names)
            await self.create(TRAINJOB, (TRAIN_JOB | each for each in metadata))
            await asyncio.gather(*self._ends.values())
        return time.perf_counter() - started

    async def create(self, kind: Kind, bodies: Iterable[Manifest]) -> None:
        async def create_some() -> None:
            for body in remaining:
                await self._api.send("POST", kind.path(NAMESPACE), body)

        remaining = iter(bodies)
        await asyncio.gather(*(create_some() for _ in range(_CONNECTIONS)))

    async def follow(self) -> None:
        completers = (self._complete_jobs() for _ in range(_CONNECTIONS))
        await asyncio.gather(self._notice_jobs(), self._notice_ends(), *completers)

    async def _notice_jobs(self) -> None:
        async for change, body in changes(self._api, JOB):
            if change == "ADDED":
                self._new_jobs.put_nowait(body["metadata"]["name"])

    async def _complete_jobs(self) -> None:
        while name := await self._new_jobs.get():
            await self._api.patch(f"{JOB.path(NAMESPACE, name)}/status", {"status": _COMPLETE})

    async def _notice_ends(self) -> None:
        async for _, body in changes(self._api, TRAINJOB):
            end = self._ends.get(body["metadata"].get("name"))
            for condition in body.get("status", {}).get("conditions", []):
                if condition["type"] == "Failed":
                    raise RuntimeError(f"a TrainJob failed: {condition['message']}")
                if condition["type"] == "Complete" and end and not end.done():
                    end.set_result(None)


@contextlib.asynccontextmanager
async def driving(plane: ControlPlane) -> AsyncIterator[Driver]:
    async with plane.connected() as api, asyncio.TaskGroup() as group:
        driver = Driver(api)
        following = group.create_task(driver.follow())
        await driver.warm_up()
        yield driver
        following.cancel()


async def changes(api: ApiServer, kind: Kind) -> AsyncIterator[tuple[str, Manifest]]:
    """Begins with what exists. The server puts a watch off until its own cache is filled."""
    body = await api.request("GET", kind.path(NAMESPACE))
    for item in body["items"]:
        yield "ADDED", item
    url = api.url + kind.path(NAMESPACE)
    async with api.session(timeout=aiohttp.ClientTimeout()) as session:
        while True:
            query = {"watch": "true", "resourceVersion": body["metadata"]["resourceVersion"]}
            async with session.get(url, params=query) as response:
                if response.status == 429:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                if not response.ok:
                    raise await ApiError.of(response)
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"]["code"], event["object"]["message"])
                    yield event["type"], (body := event["object"])


async def _until_admitted(request: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await request()
            return
        except ApiError as error:
            if "webhook" not in str(error):
                raise
            await asyncio.sleep(_RETRY_SECONDS)
