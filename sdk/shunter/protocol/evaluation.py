"""What a run shows of its model: the final report beside the base model, and sampled text."""

import json
from collections.abc import Iterator
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from shunter.api.limits import MAX_ANSWER_CHARACTERS, MAX_ANSWERS

_Text = Annotated[str, Field(max_length=MAX_ANSWER_CHARACTERS)]
_Optional = Annotated[float | None, Field(exclude_if=lambda value: value is None)]
_ROWS = {
    "loss": ("Loss", ".4f"),
    "token_accuracy": ("Token accuracy", ".1%"),
    "preference_accuracy": ("Preference accuracy", ".1%"),
    "reward_accuracy": ("Reward accuracy", ".1%"),
    "reward_margin": ("Reward margin", ".4f"),
    "chosen_reward": ("Chosen reward", ".4f"),
    "rejected_reward": ("Rejected reward", ".4f"),
    "reward": ("Reward", ".4f"),
    "completion_length": ("Completion length", ".1f"),
}


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Scores(_Part):
    """One model's scores on the held-out targets. None if not measured, or not finite."""

    loss: float | None = None
    token_accuracy: float | None = None
    """The share of tokens that the model found likeliest, given the right earlier ones."""
    preference_accuracy: _Optional = None
    """The share of pairs whose chosen answer the model finds likelier."""
    reward_accuracy: _Optional = None
    """The share of pairs whose chosen answer gained more over the reference."""
    reward_margin: _Optional = None
    chosen_reward: _Optional = None
    rejected_reward: _Optional = None
    reward: _Optional = None
    """The mean reward of sampled completions."""
    completion_length: _Optional = None


class Answer(_Part):
    """A held-out prompt, its answer in the data, and both models' greedy answers."""

    prompt: _Text
    expected: _Text
    base: _Text | None = None
    tuned: _Text


class Completion(_Part):
    """A sampled completion. Its reward is None if no function scored it."""

    text: _Text
    reward: float | None = None


class Samples(_Part):
    """A prompt of the latest step, with some of its completions from the best to the worst."""

    step: int
    prompt: _Text
    completions: list[Completion] = Field(max_length=MAX_ANSWERS)


class Evaluation(_Part):
    """The `evaluation` of summary.json and of a job's history."""

    examples: int
    step: int
    """The step whose weights are the tuned model."""
    base: Scores
    tuned: Scores
    answers: list[Answer] = Field([], max_length=MAX_ANSWERS)

    def table(self) -> list[tuple[str, str, str]]:
        """The scores as text, under a header row."""
        title = f"On {self.examples:,} held-out examples"
        rows = [(title, "Base", f"Tuned (step {self.step})")]
        for name, (label, form) in _ROWS.items():
            base, tuned = (getattr(scores, name) for scores in (self.base, self.tuned))
            repeats_reward = name == "loss" and self.tuned.reward is not None
            if (base, tuned) != (None, None) and not repeats_reward:
                rows.append((label, _number(base, form), _number(tuned, form)))
        return rows

    def lines(self) -> list[str]:
        """The whole report, for a terminal."""
        rows = self.table()
        width = max(len(label) for label, *_ in rows)
        table = [f"{label:<{width}}  {base:<8}  {tuned}" for label, base, tuned in rows]
        return [*table, "", *self.answer_lines()][:-1]

    def answer_lines(self) -> Iterator[str]:
        """The answers, with each text quoted on one line."""
        for answer in self.answers:
            for name, text in answer.model_dump(exclude_none=True).items():
                yield f"{f'{name.capitalize()}:':<10}{json.dumps(text, ensure_ascii=False)}"
            yield ""


def shortened(text: str, *, keep_end: bool = False) -> str:
    """The text within the limit of an answer."""
    if len(text) <= (most := MAX_ANSWER_CHARACTERS):
        return text
    return f"…{text[1 - most :]}" if keep_end else f"{text[: most - 1]}…"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
