"""Reports whether a step took its work from the cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from shunter.protocol.history import AFRESH, FROM_CACHE
from shunter_steps.core.report_file import update_report


class CacheUse:
    """Whether this step had a cache hit, for the job's timeline."""

    def __init__(self) -> None:
        self.was_hit: bool | None = None

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Report it on success only: after a failure, the termination message holds the cause."""
        yield
        if self.was_hit is not None:
            update_report(activity=FROM_CACHE if self.was_hit else AFRESH)


cache_use = CacheUse()
