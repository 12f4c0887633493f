"""A local run's files as a TrainJob and a plan. One whose files are damaged is still a job."""

import contextlib
import re
from datetime import UTC, datetime

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import API_VERSION, INITIALIZER_VOLUME
from shunter.api.runtime import Runtime
from shunter.api.status import ClaimChoice, Contents, Phase, Reason, TrainJobStatus, timestamp
from shunter.api.trainjob import RuntimeRef, TrainJob
from shunter.backends.base import StoredJob
from shunter.backends.local.interruption import abandoned
from shunter.backends.local.run_folder import Damaged, RunFolder, read_stored
from shunter.lifecycle.actions import Note, noted
from shunter.lifecycle.ending import ended
from shunter.planning.plan import Plan, plan, preview

_SHAPE_FAULTS = (Damaged, InvalidInput, LookupError, TypeError, ValueError)


def plan_of_run(request: Manifest) -> Plan:
    job, runtime = parse(TrainJob, request["job"]), parse(Runtime, request["runtime"])
    if "claim" not in request:
        return preview(job, runtime, accepted=True)
    status = TrainJobStatus(claim=parse(ClaimChoice, request["claim"]))
    return plan(job.model_copy(update={"status": status}), runtime)


def stored_job(run: RunFolder) -> StoredJob | None:
    """None if the run is being made or deleted."""
    alive = run.has_runner()  # asked first: a runner that ends in between has written its state
    body: Manifest | None = None
    try:
        if not (request := read_stored(run.request)):
            return None
        body = _checked(request["job"])
        status = parse(TrainJobStatus, read_stored(run.state).get("status", {}))
        if not alive and not status.claim and any(run.path.glob("volumes/*/*")):
            raise Damaged(f"{run.state} is missing or incomplete")
    except _SHAPE_FAULTS as fault:
        file = run.state if body else run.request
        problem = str(fault) if isinstance(fault, Damaged) else f"{file} is damaged"
        body, status = body or _stand_in(run), _damaged(run, problem, alive)
    if not alive and not status.ending:
        status = abandoned(status, body, run.last_sign_of_life())
    return StoredJob(body | {"status": status.manifest()})


def _checked(body: Manifest) -> Manifest:
    parse(RuntimeRef, body["spec"]["runtimeRef"])
    metadata = body["metadata"]
    datetime.fromisoformat(metadata["creationTimestamp"])
    if not all(re.fullmatch(r"[\w-]+", metadata[key]) for key in ("name", "uid")):
        raise ValueError("the job's name and UID must be usable as a directory name")
    return body


def _stand_in(run: RunFolder) -> Manifest:
    name, found = run.path.name.partition("@")[0], run.path.stat()
    created = timestamp(datetime.fromtimestamp(found.st_mtime, UTC))
    uid = run.path.name.partition("@")[2] or f"{found.st_ino:08x}"
    metadata = {"name": name, "namespace": "default", "uid": uid, "creationTimestamp": created}
    spec = {"runtimeRef": {"name": "unknown"}}
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": metadata, "spec": spec}


def _damaged(run: RunFolder, problem: str, alive: bool) -> TrainJobStatus:
    """Nothing says what its volume holds, so that counts as the only copy of something."""
    own = next(run.own_claim(INITIALIZER_VOLUME).parent.glob(f"{INITIALIZER_VOLUME}-*"), None)
    claim, work = own and ClaimChoice(name=own.name, created=True), Contents.FILES
    with contextlib.suppress(*_SHAPE_FAULTS):
        planned = plan_of_run(read_stored(run.request))
        claim, work = planned.claim, Contents.CHECKPOINTS if planned.has_checkpoints else work
    status = TrainJobStatus(claim=claim and claim.model_copy(update={"contents": work.value}))
    if alive:
        return noted(status, Phase.RUNNING, Note(Reason.DAMAGED, f"{problem}; the run goes on"))
    note = Note(Reason.DAMAGED, f"{problem}; its volume is as it was")
    return ended(status, Phase.FAILED, note, run.last_sign_of_life())
