"""The time between saves, which follows what a save costs and how often the run fails."""

import math
from dataclasses import dataclass

_LONGEST, _SHORTEST = 600, 5
_SHARE_OF_TIME = 0.02
# SIGTERM must wait for a save that is under way, so the volume stays idle most of the time.
_IDLE = 4
# Until a save has been measured, it is taken to be this slow.
_ASSUMED_SECONDS, _ASSUMED_SPEED = 0.5, 100 * 2**20


@dataclass
class SaveTimer:
    """`fixed` is the job's own interval, and `size` a process's share of a checkpoint in bytes."""

    fixed: float | None
    size: float
    cost: float | None = None
    """The seconds for which a save holds training up, once that has been measured."""
    duration: float = 0
    """The seconds that the last save took in all, with its part in the background."""

    def add(self, seconds: float) -> None:
        """A slower save counts at once, and a faster one by half."""
        self.cost = max(seconds, (seconds + (self.cost or 0)) / 2)

    def interval(self, held_seconds: float, restarts: int) -> float:
        """Young's optimum (1974), if that takes little enough of the time."""
        if self.fixed:
            return self.fixed
        cost = _ASSUMED_SECONDS + self.size / _ASSUMED_SPEED if self.cost is None else self.cost
        between_failures = held_seconds / (restarts + 1)
        best = math.sqrt(2 * cost * between_failures)
        return min(_LONGEST, max(best, cost / _SHARE_OF_TIME, _IDLE * self.duration, _SHORTEST))
