"""A run's held-out losses, which decide its best step, an early stop and its final report."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from shunter.protocol.evaluation import Evaluation
from shunter_steps.checkpoint.checkpoints import Checkpoint, checkpoint_name
from shunter_steps.checkpoint.manager import CheckpointManager, Peers
from shunter_steps.core.step import log

T = TypeVar("T")


class BestStep:
    """The held-out loss of each evaluated step, on rank 0. One that is not finite is infinite."""

    def __init__(self, manager: CheckpointManager, peers: Peers, patience: int | None) -> None:
        self._manager, self._peers, self._patience = manager, peers, patience
        self._losses: dict[int, float] = {}
        self.saved: set[int] = set()
        """The steps that have a checkpoint, or are getting one."""

    def add(self, metrics: Mapping[str, Any]) -> None:
        if (loss := metrics.get("held_out_loss")) is not None:
            self._losses[metrics["step"]] = loss if math.isfinite(loss) else math.inf

    def at(self, step: int) -> float | None:
        return if_finite(self._losses.get(step))

    def beats_saved(self, step: int) -> bool:
        if (loss := self.at(step)) is None:
            return False
        return all(loss < self._losses.get(other, math.inf) for other in list(self.saved))

    def is_out_of_patience(self, step: int) -> bool:
        """True if the run should end with this step. A collective."""
        if not self._patience:
            return False
        losses = list(self._losses.values()) or [0]
        since_lowest = len(losses) - 1 - losses.index(min(losses))
        if ends := not self._peers.rank and since_lowest >= self._patience:
            cause = f"{self._patience} evaluation(s) in a row found no lower held-out loss"
            log.info("Stopping early at step %d: %s", step, cause)
        return bool(self._peers.largest(int(ends)))

    def step(self, last: int) -> int:
        """On rank 0, the best checkpoint's step if it beats the last step, or else the last."""
        best, loss = self._manager.best(), self.at(last)
        if not best or (loss is not None and loss <= (best.held_out_loss or 0)):
            return last
        return best.step

    def checkpoint(self, last: int) -> Checkpoint | None:
        """The best intact checkpoint, if it beats the last step. A collective."""
        peers = self._peers
        while (step := peers.largest(0 if peers.rank else self.step(last))) != last:
            best = Checkpoint.described_in(self._manager.root / checkpoint_name(step))
            if not peers.largest(int(bool(best.changed_file(peers.rank, peers.size)))):
                return best
            if not peers.rank:
                self._manager.set_aside(best.directory, "a file has changed since it was written")
        return None


def evaluation_in(summary: Mapping[str, Any], last_step: int) -> Evaluation | None:
    """The final report: the summary's losses, with whatever else the engine measured."""
    if "held_out_loss_before" not in summary:
        return None
    fields = {"step": last_step, "examples": summary["held_out_examples"]}
    fields |= summary.get("evaluation", {})
    for model, key in (("base", "held_out_loss_before"), ("tuned", "held_out_loss")):
        fields[model] = fields.get(model, {}) | {"loss": if_finite(summary.get(key))}
    return Evaluation.model_validate(fields)


def if_finite(value: T) -> T | None:
    """None for NaN and infinity, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
