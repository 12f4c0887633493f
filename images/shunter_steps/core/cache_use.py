"""Whether the cache spared a step its work, for the job's timeline."""

from collections.abc import Iterator
from contextlib import contextmanager

from shunter.protocol.history import AFRESH, FROM_CACHE
from shunter_steps.core.report_file import update_report


class CacheUse:
    def __init__(self) -> None:
        self.was_hit: bool | None = None

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Only on success: the termination message of a failure is read for its cause."""
        yield
        if self.was_hit is not None:
            update_report(activity=FROM_CACHE if self.was_hit else AFRESH)


cache_use = CacheUse()
