"""`shunter cache`."""

import contextlib
import posixpath
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from rich.filesize import decimal

from shunter.backends.base import Backend, BackendError, NotFound, Refused, StoredJob
from shunter.backends.outputs import open_outputs
from shunter.cli.output import age, complain, confirm, print_table, say
from shunter.lifecycle.retention import keep_setting
from shunter.protocol.cache import Holding

_DAY = 86_400
_KINDS = {"downloads": "download", "tokens": "tokens", "job": "deleted job"}
# Run where a volume is: its size, and when it was last written.
_USAGE = """
import os, sys
stats = [os.lstat(f"{top}/{name}") for top, _, names in os.walk(sys.argv[1]) for name in names]
print(sum(s.st_size for s in stats), max([s.st_mtime for s in stats], default=0))
"""


def list_cache(backend: Backend, claim: str | None) -> None:
    if found := list(_removable(backend, claim)):
        _print(found)
        say(f"{decimal(sum(holding.size for holding in found))} in all")
    else:
        say(f"Nothing is cached {backend.place}")


def prune_cache(backend: Backend, claim: str | None, days: float, agreed: bool) -> None:
    found = _removable(backend, claim)
    old = [h for h in found if h.used <= time.time() - days * _DAY or not days]
    if (folders := [holding for holding in old if holding.kind == "job"]) and not agreed:
        _print(folders)
        if not confirm("These may hold the only copy of a job's results. Delete them too?"):
            say("Keeping them; --yes deletes them without asking")
            old = [holding for holding in old if holding not in folders]
    names = [holding.name for holding in old if not found[holding]]
    removed = backend.holdings(claim, names) if names else []
    for holding in reversed(old):  # a job's successors have their directories on its PVC
        if job := found[holding]:
            with contextlib.suppress(Refused):
                backend.remove_kept(job)
                removed.append(holding)
    busy = (
        f", and left {len(old) - len(removed)} that a job is using"
        if len(removed) < len(old)
        else ""
    )
    say(f"Removed {len(removed)} item(s), {decimal(sum(h.size for h in removed))}{busy}")


def _removable(backend: Backend, claim: str | None) -> dict[Holding, StoredJob | None]:
    """What may be removed. A volume that a deleted job left maps to that job."""
    deleted = backend.deleted_jobs()
    try:
        found = backend.holdings(claim)
    except NotFound:
        if claim or not deleted:
            raise
        found = []
    # In this order, a job that starts in between is not taken for a deleted one.
    known = {job.uid for job in [*backend.jobs(), *deleted]}
    free = (job for job in deleted if not keep_setting(job.body, job.status))
    wanted = (job for job in free if job.status.claim and claim in (None, job.status.claim.name))
    volumes = {_volume(backend, job): job for job in wanted}
    return {holding: None for holding in found if holding.uid not in known} | volumes


def _volume(backend: Backend, job: StoredJob) -> Holding:
    try:
        with open_outputs(backend, job) as outputs:
            answer = b"".join(outputs.python(["-Ic", _USAGE, posixpath.dirname(outputs.folder)]))
    except (BackendError, Refused) as error:  # as under a full quota, which is when people prune
        complain(f"The size and age of {job.reference} are unknown: {error}")
        answer = f"0 {time.time()}".encode()
    size, used = answer.split()
    return Holding(job.reference, "job", job.reference, int(size), float(used), job.uid)


def _print(found: Sequence[Holding]) -> None:
    rows = [
        (
            _KINDS[h.kind],
            decimal(h.size),
            age(datetime.fromtimestamp(h.used, UTC).isoformat()),
            h.label,
        )
        for h in found
    ]
    print_table([("KIND", "SIZE", "USED", "OF"), *rows])
