"""The interface of a training objective. `prepare` imports it, so it loads no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Example, Examples, Store, answers_of, open_store
from shunter_steps.models.sampling import Sampler
from shunter_steps.telemetry.means import Means

if TYPE_CHECKING:
    from torch import Tensor

    from shunter_steps.data.chat_template import ChatTemplate
    from shunter_steps.data.preparation import EncodedRow
    from shunter_steps.data.readers import Row
    from shunter_steps.models.packing import Policy
    from shunter_steps.models.world import World

Logprobs = NDArray[np.float64]


class Model(Protocol):
    """What an objective may ask of the model before the training passes. All ranks must ask."""

    @property
    def world(self) -> "World": ...

    @property
    def sampler(self) -> Sampler: ...

    def logprobs(self, batch: Sequence[Example], temperature: float = 1) -> list[Logprobs]:
        """The log-probabilities of each sequence's targets, on every rank."""

    def reference(self, batch: Sequence[Example], temperature: float = 1) -> list[Logprobs]:
        """The same under the job's first model. For `fixed_inputs`, it may be only their sum."""


@dataclass(frozen=True)
class Rollout:
    """A batch as the loss needs it, with any completions, rewards and reference scores."""

    sequences: Sequence[Example]
    """Those that add to the loss."""
    normalizer: float
    """The number by which their summed loss is divided. It must add up over batches."""
    means: Means = field(default_factory=Means)
    """Metrics, which are the same on all ranks."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the step's `StepMetrics`."""


@dataclass(frozen=True)
class Objective(ABC):
    """What a run optimizes: its examples, each step's batch, and the loss.

    A step's loss is the sum of `loss` over its micro-batches, divided by the normalizer of the
    whole batch. So it does not depend on how the batch is split among ranks.
    """

    workspace: Workspace
    settings: Settings
    shape: Shape
    is_separable: ClassVar[bool] = False
    """True if the sequences that share a prompt may go into different micro-batches."""

    @staticmethod
    def encode(row: "Row", template: "ChatTemplate", settings: Settings) -> "EncodedRow":
        """Turn a dataset's row into the texts that `prepare` tokenizes. A corpus has no rows."""
        from shunter_steps.data.preparation import encode_supervised  # a trainer needs no readers

        return encode_supervised(row, template, settings)

    def open_store(self) -> Store:
        """Open the examples that `prepare` wrote."""
        return open_store(self.workspace.prepared, self.settings, self.shape)

    def check(self) -> None:
        """Fail in `prepare` on whatever would fail in training."""
        return

    @abstractmethod
    def rollout(self, batch: Sequence[Example], model: Model, step: int | None) -> Rollout:
        """Prepare a step's batch for the loss, or with no `step` a held-out one."""

    @abstractmethod
    def loss(self, policy: "Policy", examples: Sequence[Example]) -> "Tensor":
        """The loss summed over one micro-batch, from one call of a method of `policy`."""

    def fixed_inputs(self, batch: Sequence[Example]) -> Sequence[Example]:
        """What `rollout` will ask the reference about, if that is known before training."""
        return []

    def derived(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The metrics that follow from the means of a step's others."""
        return {}

    def held_out_loss(self, metrics: Mapping[str, float]) -> float:
        """The number that the best step has the least of."""
        return metrics["loss"]

    def question(self, example: Example) -> tuple[list[int], list[int] | str] | None:
        """A prompt for the report, with the answer that the data wants."""
        return next(answers_of(example), None)

    @property
    def updates_per_step(self) -> int:
        return 1

    def batch(self, step: int) -> list[Example]:
        """The sequences of a step, which depend only on the seed and the step."""
        return self.examples.sequences(self.order.batch(step))

    def held_out_batches(self) -> Iterator[list[Example]]:
        return self.held_out.batched(self.settings.global_batch_size)

    @property
    def examples(self) -> Examples:
        return self._split[0]

    @property
    def held_out(self) -> Examples:
        return self._split[1]

    @cached_property
    def order(self) -> DataOrder:
        return DataOrder.of(self.examples, self.settings)

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.workspace.tokenizer / "tokenizer.json"))

    @cached_property
    def _split(self) -> tuple[Examples, Examples]:
        return self.open_store().split(self.settings)
