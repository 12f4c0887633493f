"""Supervised fine-tuning and pre-training, which both minimize the next token's cross-entropy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shunter_steps.data.adjustments import as_trained
from shunter_steps.data.store import Example, Store, TokenStore, count_targets
from shunter_steps.trainer.objectives.base import Model, Objective, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from shunter_steps.models.packing import Policy


class Pretraining(Objective):
    """The mean cross-entropy over every token of a corpus."""

    def rollout(self, batch: Sequence[Example], model: Model, step: int | None) -> Rollout:
        return Rollout(batch, count_targets(batch))

    def loss(self, policy: "Policy", examples: Sequence[Example]) -> "Tensor":
        return policy.cross_entropy()


class SupervisedFineTuning(Pretraining):
    """The mean cross-entropy over the answers' tokens."""

    def open_store(self) -> Store:
        return as_trained(TokenStore(self.workspace.prepared))
