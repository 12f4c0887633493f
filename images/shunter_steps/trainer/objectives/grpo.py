"""GRPO (Shao et al., 2024) as TRL defines it: a completion that beats its group gets likelier."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from shunter.protocol import evaluation
from shunter.training.objectives import GrpoSettings
from shunter.training.settings import Settings
from shunter_steps.core.step import StepError
from shunter_steps.data.store import Example, TokenStore, count_targets, count_tokens, groups_of
from shunter_steps.models.model_directory import generation_config, stop_tokens_in
from shunter_steps.models.sampling import Request
from shunter_steps.rewards.built_in import Completion
from shunter_steps.rewards.scorer import Scorer, Scores, try_rewards
from shunter_steps.telemetry.means import Means
from shunter_steps.trainer.objectives.base import Logprobs, Model, Objective, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from shunter_steps.data.chat_template import ChatTemplate
    from shunter_steps.data.preparation import EncodedRow
    from shunter_steps.data.readers import Row
    from shunter_steps.models.packing import Policy

_LEAST_SPREAD = 1e-4
_MOST_LOGGED_METRICS = 16


@dataclass(frozen=True)
class _Sampled(Example):
    """A prompt with one completion."""

    advantage: float = 0.0
    old: Logprobs | None = None
    """Under the weights that sampled it. None if those are the weights being trained."""
    reference: Logprobs | None = None


class Grpo(Objective):
    """The clipped policy gradient, with each prompt's other completions as the baseline."""

    settings: GrpoSettings
    is_separable: ClassVar[bool] = True

    @staticmethod
    def encode(row: "Row", template: "ChatTemplate", settings: Settings) -> "EncodedRow":
        from shunter_steps.data.completions import encode_prompt

        return encode_prompt(row, template, settings)

    def check(self) -> None:
        if self.settings.check_rewards:
            try_rewards(self.settings, self.examples, self._store, self.order.steps)

    @property
    def updates_per_step(self) -> int:
        return self.settings.num_iterations

    def rollout(self, batch: Sequence[Example], model: Model, step: int | None) -> Rollout:
        settings, means = self.settings, Means()
        count = (not step and settings.num_generations_eval) or settings.num_generations
        tokens, scores = self._sampled_and_scored(batch, count, model, step)
        rewards = self._rewards(scores, means).reshape(-1, count)
        advantages = self._advantages(rewards, means).flatten()
        means.add("completion_length", np.array(list(map(len, tokens))))
        means.add("completions_cut_off", np.array([t[-1] not in self._stop_tokens for t in tokens]))
        if not step:  # held-out prompts are only scored
            return Rollout([], 1, means)

        sequences = [
            _joined(batch[index // count], own, float(advantages[index]), not index % count)
            for index, own in enumerate(tokens)
        ]
        extras = {"tokens": count_tokens(sequences), "target_tokens": count_targets(sequences)}
        normalizer = {
            "dapo": count_targets(sequences),
            "grpo": len(sequences),
            "dr_grpo": len(sequences) * settings.max_completion_length,
        }[settings.loss_type]
        samples = self._samples(step, batch, tokens, rewards)
        return Rollout(self._for_the_loss(sequences, model), normalizer, means, extras | samples)

    def loss(self, policy: "Policy", examples: Sequence[Example]) -> "Tensor":
        import torch

        settings, sampled = self.settings, cast(Sequence[_Sampled], examples)
        logprobs = torch.cat(list(policy.token_logprobs(settings.temperature)))
        counts = np.array(policy.batch.target_counts)

        def placed(parts: Sequence[Any]) -> "Tensor":
            return torch.from_numpy(np.concatenate(parts)).to(logprobs)

        old = logprobs.detach() if sampled[0].old is None else placed([s.old for s in sampled])
        ratios = (logprobs - old).exp()
        advantages = placed([np.repeat([each.advantage for each in sampled], counts)])
        clipped = ratios.clamp(1 - settings.epsilon, 1 + settings.epsilon)
        losses = -torch.minimum(ratios * advantages, clipped * advantages)
        if settings.beta:
            gaps = placed([each.reference for each in sampled]) - logprobs
            divergences = (gaps.exp() - gaps - 1) * ratios
            policy.means.add("kl", divergences.detach())
            losses = losses + settings.beta * divergences
        if settings.loss_type == "grpo":
            losses = losses / placed([np.repeat(counts, counts)])
        return losses.sum()

    def held_out_loss(self, metrics: Mapping[str, float]) -> float:
        if "reward" not in metrics:
            raise StepError(
                "no reward applies to any held-out row; hold out rows that one can score"
            )
        return -metrics["reward"]

    def question(self, example: Example) -> tuple[list[int], list[int] | str] | None:
        answer = json.loads(example.fields)["answer"]
        return example.tokens.tolist(), "" if answer is None else str(answer)

    def _sampled_and_scored(
        self, batch: Sequence[Example], count: int, model: Model, step: int | None
    ) -> tuple[list[list[int]], list[Scores]]:
        """Each replica samples and scores its share. All ranks get all of it, in order."""
        settings, world, total = self.settings, model.world, len(batch) * count
        own = range(
            total * world.replica // world.replicas, total * (world.replica + 1) // world.replicas
        )
        prompts = [example.tokens.tolist() for example in batch]
        keys = [zlib.crc32(example.tokens.tobytes()) for example in batch]
        # With its place in the batch, a prompt that occurs twice gets other completions.
        requests = [
            Request(prompts[n // count], (settings.seed, step or 0, keys[n // count], n))
            for n in own
        ]
        limit, temperature = settings.max_completion_length, settings.temperature
        tokens = model.sampler.sample(requests, limit, temperature, self._stop_tokens)
        scores = Scores({}, [])
        if world.has_loss:
            rows = [json.loads(batch[n // count].fields) for n in own]
            completions = list(map(Completion, self._decoded(tokens), tokens, rows))
            scores = self._scorer.score(completions, step - 1 if step else self.order.steps)
        shares = world.gathered((tokens, scores))
        return list(chain(*(tokens for tokens, _ in shares))), [scores for _, scores in shares]

    def _rewards(self, shares: Sequence[Scores], means: Means) -> NDArray[np.float64]:
        """Each completion's weighted sum of the rewards that apply to it. NaN if none does."""
        names = list(shares[0].by_reward)
        table = np.array(
            [list(chain(*(s.by_reward[name] for s in shares))) for name in names], float
        )
        for name, values in zip(names, table, strict=True):
            means.add(f"rewards/{name}", values[~np.isnan(values)])
        logged = [
            (re.sub(r"[^\w./-]", "_", n, flags=re.ASCII)[:40], v)
            for s in shares
            for n, v in s.metrics
        ]
        for name in sorted({name for name, _ in logged})[:_MOST_LOGGED_METRICS]:
            values = np.array([value for own, value in logged if own == name])
            means.add(f"logged/{name}", values[np.isfinite(values)])
        weights = np.array(self.settings.reward_weights or [1.0] * len(names))
        return np.where(np.isnan(table).all(0), np.nan, weights @ np.nan_to_num(table))

    def _advantages(self, rewards: NDArray[np.float64], means: Means) -> NDArray[np.float64]:
        """`rewards` has a row for each prompt. A completion without one gets no advantage."""
        known = np.ma.masked_invalid(rewards)
        has_signal = np.ma.filled(known.max(1) > known.min(1), False)
        advantages = np.ma.filled(known - known.mean(1, keepdims=True), 0) * has_signal[:, None]
        spreads = np.sqrt(np.square(advantages).sum(1) / np.maximum(1, known.count(1) - 1))
        means.add("reward", known.compressed())
        means.add("reward_std", spreads)
        means.add("groups_without_signal", ~has_signal)
        is_scaled = self.settings.scale_rewards == "group"
        return np.asarray(advantages / (spreads[:, None] + _LEAST_SPREAD if is_scaled else 1))

    def _for_the_loss(self, sequences: list[_Sampled], model: Model) -> list[_Sampled]:
        settings = self.settings
        if settings.beta:
            pairs = zip(sequences, model.reference(sequences, settings.temperature), strict=True)
            sequences = [replace(each, reference=found) for each, found in pairs]
        else:  # the others have no gradient
            groups = ([each for each in group if each.advantage] for group in groups_of(sequences))
            sequences = [replace(s, starts_row=not n) for own in groups for n, s in enumerate(own)]
        if settings.num_iterations > 1:
            pairs = zip(sequences, model.logprobs(sequences, settings.temperature), strict=True)
            sequences = [replace(each, old=found) for each, found in pairs]
        return sequences

    def _samples(
        self,
        step: int,
        batch: Sequence[Example],
        tokens: list[list[int]],
        rewards: NDArray[np.float64],
    ) -> dict[str, Any]:
        """The prompt whose rewards differ most, with completions from its best to its worst."""
        count, ranks = rewards.shape[1], np.nan_to_num(rewards)
        if not (shown := min(count, self.settings.evaluation_answers)):
            return {}
        group = int(np.ptp(ranks, axis=1).argmax())
        chosen = np.argsort(-ranks[group], kind="stable")[
            np.linspace(0, count - 1, shown, dtype=int)
        ]
        texts = self._decoded([tokens[group * count + n] for n in chosen])
        completions = [
            evaluation.Completion(
                text=evaluation.shortened(text), reward=None if np.isnan(reward) else reward
            )
            for text, reward in zip(texts, rewards[group, chosen], strict=True)
        ]
        prompt = json.loads(batch[group].fields)["prompt"]
        prompt = evaluation.shortened(
            prompt if isinstance(prompt, str) else prompt[-1]["content"], keep_end=True
        )
        return {"samples": evaluation.Samples(step=step, prompt=prompt, completions=completions)}

    def _decoded(self, tokens: list[list[int]]) -> list[str]:
        bare = [own[:-1] if own[-1] in self._stop_tokens else own for own in tokens]
        return list(self.tokenizer.decode_batch(bare))

    @cached_property
    def _store(self) -> TokenStore:
        return cast(TokenStore, self.examples.store)

    @cached_property
    def _stop_tokens(self) -> set[int]:
        return {
            *self._store.record["stop_tokens"],
            *stop_tokens_in(generation_config(self.workspace.model)),
        }

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.settings, self._store, self.order.steps)


def _joined(prompt: Example, completion: list[int], advantage: float, is_first: bool) -> _Sampled:
    tokens = np.concatenate([prompt.tokens, np.array(completion, np.uint32)])
    is_target = np.arange(len(tokens)) >= len(prompt.tokens)
    return _Sampled(tokens, is_target, is_first, advantage=advantage)
