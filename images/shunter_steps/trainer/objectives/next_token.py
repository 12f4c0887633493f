"""Supervised fine-tuning and pre-training, which both minimize the next token's cross-entropy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shunter_steps.data.adjustments import as_trained
from shunter_steps.data.store import Example, Store, TokenStore, count_targets, open_store
from shunter_steps.trainer.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from shunter_steps.models.packing import Policy


class Pretraining(Objective):
    """The mean cross-entropy over every token of a corpus."""

    def open_store(self) -> Store:
        return open_store(self.workspace.prepared, self.settings, self.shape)

    def loss(self, policy: "Policy", examples: Sequence[Example]) -> "Tensor":
        return policy.cross_entropy()

    def normalizer(self, batch: Sequence[Example]) -> float:
        return count_targets(batch)


class SupervisedFineTuning(Pretraining):
    """The mean cross-entropy over the answers' tokens."""

    def open_store(self) -> Store:
        return as_trained(TokenStore(self.workspace.prepared))
