"""DPO, IPO and KTO, which move answers' likelihoods away from those under a reference model.

The losses are those of Rafailov et al. (2023), Azar et al. (2023) and Ethayarajh et al. (2024),
as TRL defines them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from shunter.training.memory import max_length
from shunter.training.objectives import DpoSettings, KtoSettings
from shunter.training.settings import Settings
from shunter_steps.core.step import StepError, log
from shunter_steps.data.store import Example
from shunter_steps.trainer.objectives.base import Model, Objective, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from shunter_steps.data.chat_template import ChatTemplate
    from shunter_steps.data.preparation import EncodedRow
    from shunter_steps.data.readers import Row
    from shunter_steps.models.packing import Policy

_DESIRABLE = b"true"
_MOST_IMBALANCE = 1.5


@dataclass(frozen=True)
class _Scored(Example):
    """A sequence with its targets' summed log-probability under the reference."""

    reference: float = 0.0
    kl: float = 0.0
    """For KTO, the batch's estimate of the policy's divergence from the reference."""

    @classmethod
    def of(cls, example: Example, reference: float, kl: float = 0.0) -> "_Scored":
        return cls(**vars(example), reference=float(reference), kl=kl)


def _sums(policy: "Policy", examples: Sequence[Example]) -> tuple["Tensor", "Tensor"]:
    """Each sequence's log-probability, and what it has gained over the reference's."""
    import torch

    # In fp32, the sum over a long answer would lose the digits in which the two differ.
    sums = torch.stack([each.sum(dtype=torch.float64) for each in policy.token_logprobs()])
    return sums, sums - sums.new_tensor([cast(_Scored, each).reference for each in examples])


def _wins(margins: "Tensor") -> "Tensor":
    """A tie counts as half, so that the reference itself scores what chance does."""
    return (margins.detach().sign() + 1) / 2


class Dpo(Objective):
    """The mean loss over pairs, each of which is its chosen and its rejected sequence."""

    settings: DpoSettings

    @staticmethod
    def encode(row: "Row", template: "ChatTemplate", settings: Settings) -> "EncodedRow":
        from shunter_steps.data.completions import encode_pair

        return encode_pair(row, template, settings)

    def fixed_inputs(self, batch: Sequence[Example]) -> Sequence[Example]:
        return batch

    def rollout(self, batch: Sequence[Example], model: Model, step: int | None) -> Rollout:
        references = (each.sum() for each in model.reference(batch))
        return Rollout(list(map(_Scored.of, batch, references)), len(batch) / 2)

    def loss(self, policy: "Policy", examples: Sequence[Example]) -> "Tensor":
        from torch.nn import functional

        beta, (sums, gains) = self.settings.beta, _sums(policy, examples)
        chosen, rejected = (beta * gains.detach()).view(-1, 2).T
        for name, values in {
            "reward_margin": chosen - rejected,
            "reward_accuracy": _wins(chosen - rejected),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "preference_accuracy": _wins(sums[::2] - sums[1::2]),
        }.items():
            policy.means.add(name, values)
        if self.settings.loss_type == "sigmoid":
            return -functional.logsigmoid(beta * (gains[::2] - gains[1::2])).sum()
        gains = gains / gains.new_tensor(policy.batch.target_counts)
        return (gains[::2] - gains[1::2] - 1 / (2 * beta)).square().sum()


class Kto(Objective):
    """The mean loss over answers, each of which is desirable or not."""

    settings: KtoSettings

    @staticmethod
    def encode(row: "Row", template: "ChatTemplate", settings: Settings) -> "EncodedRow":
        from shunter_steps.data.completions import encode_labelled

        return encode_labelled(row, template, settings)

    def check(self) -> None:
        examples, settings = self.examples, self.settings
        good = sum(examples[n].fields == _DESIRABLE for n in range(len(examples)))
        bad = len(examples) - good
        log.info("Of the training examples, %d are desirable and %d undesirable", good, bad)
        if not good or not bad:
            fix = "add some, or train on good answers alone with objective=sft"
            raise StepError(f'no training row has "label": {str(not good).lower()}; {fix}')
        balance = good * settings.desirable_weight / (bad * settings.undesirable_weight)
        if not 1 / _MOST_IMBALANCE <= balance <= _MOST_IMBALANCE:
            fix = f"set kto.undesirable_weight={good * settings.desirable_weight / bad:.2g}"
            log.warning("Warning: one kind of example outweighs the other; to even them, %s", fix)

    def fixed_inputs(self, batch: Sequence[Example]) -> Sequence[Example]:
        """Each example, and then its prompt with the answer of the example before it."""
        length, inputs = max_length(self.settings, self.shape), []
        for example, other in zip(batch, [batch[-1], *batch[:-1]], strict=True):
            end, start = (int(each.is_target.argmax()) for each in (example, other))
            tokens = np.concatenate([example.tokens[:end], other.tokens[start:]])
            is_target = np.concatenate([example.is_target[:end], other.is_target[start:]])
            inputs += [example, Example(tokens[:length], is_target[:length], starts_row=False)]
        return inputs

    def rollout(self, batch: Sequence[Example], model: Model, step: int | None) -> Rollout:
        inputs = self.fixed_inputs(batch)
        references = np.array([each.sum() for each in model.reference(inputs)])
        mismatched = [Example(each.tokens, each.is_target) for each in inputs[1::2]]
        own = np.array([each.sum() for each in model.logprobs(mismatched)])
        kl = max(0.0, float((own - references[1::2]).mean()))
        scored = [_Scored.of(*pair, kl) for pair in zip(batch, references[::2], strict=True)]
        (rollout := Rollout(scored, len(batch))).means.add("kl", np.full(len(batch), kl))
        return rollout

    def loss(self, policy: "Policy", examples: Sequence[Example]) -> "Tensor":
        settings, gains = self.settings, _sums(policy, examples)[1]
        is_good = gains.new_tensor([each.fields == _DESIRABLE for each in examples]).bool()
        policy.means.add("chosen_reward", settings.beta * gains.detach()[is_good])
        policy.means.add("rejected_reward", settings.beta * gains.detach()[~is_good])
        values = settings.beta * (gains - cast(_Scored, examples[0]).kl)
        of_good = settings.desirable_weight * (-values).sigmoid()
        return of_good.where(is_good, settings.undesirable_weight * values.sigmoid()).sum()

    def derived(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if {"chosen_reward", "rejected_reward"} <= metrics.keys():
            return {"reward_margin": metrics["chosen_reward"] - metrics["rejected_reward"]}
        return {}

    def question(self, example: Example) -> tuple[list[int], list[int] | str] | None:
        return super().question(example) if example.fields == _DESIRABLE else None
