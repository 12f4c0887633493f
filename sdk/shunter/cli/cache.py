"""`shunter cache`."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from rich.filesize import decimal

from shunter.api.holdings import Holding
from shunter.backends.base import Backend
from shunter.cli.output import age, confirm, print_table, say

_DAY = 86_400
_KINDS = {"downloads": "download", "tokens": "tokens", "job": "deleted job"}


def list_cache(backend: Backend, claim: str | None) -> None:
    if found := _removable(backend, claim):
        _print(found)
        say(f"{decimal(sum(holding.size for holding in found))} in all")
    else:
        say(f"Nothing is cached {backend.place}")


def prune_cache(backend: Backend, claim: str | None, days: float, agreed: bool) -> None:
    old = [h for h in _removable(backend, claim) if h.used <= time.time() - days * _DAY or not days]
    if (folders := [holding for holding in old if holding.kind == "job"]) and not agreed:
        _print(folders)
        if not confirm("These folders may hold the only copy of their results. Delete them too?"):
            say("Keeping them; --yes deletes them without asking")
            old = [holding for holding in old if holding not in folders]
    removed = backend.holdings(claim, [holding.name for holding in old]) if old else []
    busy = (
        f", and left {len(old) - len(removed)} that a job is using"
        if len(removed) < len(old)
        else ""
    )
    say(f"Removed {len(removed)} item(s), {decimal(sum(h.size for h in removed))}{busy}")


def _removable(backend: Backend, claim: str | None) -> list[Holding]:
    # In this order, a job that starts in between is not taken for a deleted one.
    found = backend.holdings(claim)
    living = {job.body["metadata"]["uid"] for job in backend.jobs()}
    return [holding for holding in found if holding.uid not in living]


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
