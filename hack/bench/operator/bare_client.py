"""A client that makes the operator's writes and decides nothing, as a lower bound for its time.

It plans one job, and each TrainJob gets those objects under its own name.
"""

import asyncio
import json
from collections import defaultdict
from datetime import UTC, datetime

from hack.bench.operator.driver import NAMESPACE, RUNTIME, TRAIN_JOB, changes
from shunter.api.base import Manifest, parse
from shunter.api.names import TRAINJOB_LABEL
from shunter.api.runtime import Runtime
from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.api.trainjob import TrainJob
from shunter.kubeconfig import ClusterAccess
from shunter.lifecycle.status import Event, Note, changed, ended
from shunter.planning.plan import plan
from shunter.planning.snapshot import snapshot
from shunter_operator.api_server import ApiServer
from shunter_operator.kinds import BY_NAME, JOB, PVC, TRAINJOB
from shunter_operator.writer import event_manifest

_NAME, _UID, _AT_ONCE = "job-name0", "job-uid0", 16
_RELEASE = {"metadata": {"ownerReferences": None}}
_DONE = Note(Reason.ALL_JOBS_COMPLETED, "all steps completed")


class BareClient:
    def __init__(self, api: ApiServer) -> None:
        self._api, self._turn = api, asyncio.Semaphore(_AT_ONCE)
        self._completions: dict[str, asyncio.Queue[str]] = defaultdict(asyncio.Queue)
        job = parse(TrainJob, TRAIN_JOB | {"metadata": {"name": _NAME, "uid": _UID}})
        planned = plan(job, runtime := parse(Runtime, RUNTIME))
        self._objects = json.dumps([snapshot(job, runtime), *planned.objects()])
        steps = [{"name": step.name} for step in planned.steps]
        self._status = parse(TrainJobStatus, {"claim": planned.claim, "jobsStatus": steps})

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._notice_completions())
            async for change, job in changes(self._api, TRAINJOB):
                if change == "ADDED":
                    group.create_task(self._carry(job))

    async def _notice_completions(self) -> None:
        async for _, job in changes(self._api, JOB):
            if job.get("status", {}).get("succeeded"):
                metadata = job["metadata"]
                self._completions[metadata["labels"][TRAINJOB_LABEL]].put_nowait(metadata["name"])

    async def _carry(self, job: Manifest) -> None:
        name, uid = job["metadata"]["name"], job["metadata"]["uid"]
        *first, trainer = json.loads(self._objects.replace(_NAME, name).replace(_UID, uid))
        status, completions = self._status, self._completions[name]
        job = await self._write(job, changed(status, phase=Phase.INITIALIZING), first)
        finished = [await completions.get(), await completions.get()]
        status = changed(status, phase=Phase.TRAINING, finished_jobs=finished)
        job = await self._write(job, status, [trainer], released=first[1]["metadata"]["name"])
        status = changed(status, finished_jobs=[*finished, await completions.get()])
        event = event_manifest(job, Event(*_DONE))
        await self._write(job, ended(status, Phase.COMPLETE, _DONE, datetime.now(UTC)), [event])
        del self._completions[name]

    async def _write(
        self, job: Manifest, status: TrainJobStatus, new: list[Manifest], released: str = ""
    ) -> Manifest:
        path = f"{TRAINJOB.path(NAMESPACE, job['metadata']['name'])}/status"
        body = {key: job[key] for key in ("apiVersion", "kind")} | {"status": status.manifest()}
        body["metadata"] = {key: job["metadata"][key] for key in ("name", "resourceVersion")}
        async with self._turn:
            written = await self._api.request("PUT", path, body)
            if released:
                await self._api.patch(PVC.path(NAMESPACE, released), _RELEASE)
            for each in new:
                await self._api.send("POST", BY_NAME[each["kind"]].path(NAMESPACE), each)
        return written


async def main() -> None:
    await BareClient(ApiServer(ClusterAccess.load())).serve()


if __name__ == "__main__":
    asyncio.run(main())
