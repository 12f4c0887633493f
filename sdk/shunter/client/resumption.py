"""How a job goes on: a suspended one as it is, and one that failed as itself or as a successor."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from shunter.api.annotations import CLAIM, RESUME_FROM
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.redaction import HIDDEN
from shunter.api.status import Phase, Reason
from shunter.backends.base import Backend, Output, Refused, StoredJob
from shunter.backends.local.backend import LocalBackend
from shunter.client.deletion_guard import has_trained, plan_of
from shunter.lifecycle.retention import EXPORTED_PREFIX, holds_work
from shunter.planning.kueue import without_admission

# On a successor: what the user wrote in the annotations that point to the earlier job.
_AS_WRITTEN = "client.shunter/as-written"
_LONGEST_STEM = 28  # with the suffix, a name still leaves room for its pods'


@dataclass(frozen=True)
class Resumption:
    name: str
    """Of the job that will run."""
    start: Callable[[], None]


def resumption(
    backend: Backend,
    job: StoredJob,
    settings: Sequence[str],
    nodes: int | None,
    output: Output | None = None,
) -> Resumption:
    if job.phase == Phase.COMPLETE:
        raise Refused("", f'job "{job.name}" is Complete, which is final; start a new one')
    local = backend if isinstance(backend, LocalBackend) else None
    if not job.is_over:
        if settings:
            problem = "settings are for a job that has failed"
            raise InvalidInput("", f'{problem}, and "{job.name}" is {job.phase}; drop them')
        if nodes and not job.body["spec"].get("suspend"):
            raise InvalidInput("--nodes", f"needs a suspended job; run shunter suspend {job.name}")
        go_on: Callable[[], None] = partial(backend.set_suspended, job.name, False)
    elif local and not settings and job.status.ending and job.status.reason != Reason.DAMAGED:
        go_on = partial(local.reopen, job.name)
    else:
        # On a cluster an ending is final, and other settings need `prepare` to check them.
        successor = backend.successor(job, _successor(backend, job, settings, nodes))
        successor = replace(successor, output=output or (local.output_of(job) if local else None))
        return Resumption(successor.job.name, partial(backend.submit, successor))

    def start() -> None:
        if nodes:
            backend.set_nodes(job.name, nodes)
        if local and output:
            local.set_output(job, output)
        go_on()

    return Resumption(job.name, start)


def free_name(backend: Backend, job: StoredJob) -> str:
    stem = re.sub(r"-r\d+$", "", job.name)[:_LONGEST_STEM].rstrip("-")
    taken = {other.name for other in [*backend.jobs(), *backend.deleted_jobs()]}
    return next(fresh for number in count(1) if (fresh := f"{stem}-r{number}") not in taken)


def copy_of(job: StoredJob, name: str) -> Manifest:
    """What the user asked for, and not suspended."""
    given = job.body["metadata"]
    annotations = dict(given.get("annotations", {}))
    with contextlib.suppress(KeyError, ValueError, TypeError):
        annotations |= json.loads(annotations[_AS_WRITTEN])
    added = ("kubectl.kubernetes.io/last-applied-configuration", _AS_WRITTEN, EXPORTED_PREFIX)
    annotations = {
        k: v for k, v in annotations.items() if v is not None and not k.startswith(added)
    }
    metadata = {key: given[key] for key in ("namespace", "labels") if key in given}
    copy = {key: job.body[key] for key in ("apiVersion", "kind")} | {
        "metadata": {"name": name, **metadata, "annotations": annotations},
        "spec": job.body["spec"] | {"suspend": False},
    }
    return without_admission(copy)


def _successor(
    backend: Backend, job: StoredJob, settings: Sequence[str], nodes: int | None
) -> Manifest:
    planned, status = plan_of(backend, job), job.status
    if status.reason == Reason.CLAIM_LOST:
        raise Refused("", status.message or "")
    if not planned or not planned.has_checkpoints or not status.claim:
        problem = (
            f'job "{job.name}" is {job.phase}, and its runtime is gone or keeps no checkpoints'
        )
        raise Refused("", f"{problem}; start a new one")
    if has_trained(job, planned):
        raise Refused("", f"its training is done; shunter export {job.name} sends the results")
    body = copy_of(job, free_name(backend, job))
    annotations, current = (
        body["metadata"]["annotations"],
        job.body["metadata"].get("annotations", {}),
    )
    if holds_work(status):
        source = backend.lend_checkpoints(job, status.claim)
    else:  # it goes on from wherever that job would have
        source = {key: current[key] for key in (CLAIM, RESUME_FROM) if key in current}
    if job.is_deleted and (not job.is_whole or HIDDEN in json.dumps(body)):
        problem = f'"{job.name}" had credentials in its spec, or a long one, which was not kept'
        listed = ", ".join(f"{key}: {value}" for key, value in source.items())
        raise Refused("", f"{problem}; submit its file again, with the annotations {listed}")
    if written := {k: annotations.get(k) for k in source if annotations.get(k) != source[k]}:
        annotations |= source | {_AS_WRITTEN: json.dumps(written)}
    trainer = body["spec"]["trainer"] = dict(body["spec"].get("trainer", {}))
    if settings:
        trainer["args"] = [*trainer.get("args", []), *settings]
    if nodes:
        trainer["numNodes"] = nodes
    return body
