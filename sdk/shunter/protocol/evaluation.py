"""The report on held-out data with which a run ends: the base model beside the tuned one."""

import json
from collections.abc import Iterator
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from shunter.api.limits import MAX_ANSWER_CHARACTERS, MAX_ANSWERS

_Text = Annotated[str, Field(max_length=MAX_ANSWER_CHARACTERS)]


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Scores(_Part):
    """One model's scores on the held-out targets. None if not measured, or not finite."""

    loss: float | None = None
    token_accuracy: float | None = None
    """The share of tokens that the model found likeliest, given the right earlier ones."""


class Answer(_Part):
    """A held-out prompt, its answer in the data, and both models' greedy answers."""

    prompt: _Text
    expected: _Text
    base: _Text | None = None
    tuned: _Text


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
        for label, name, form in (
            ("Loss", "loss", ".4f"),
            ("Token accuracy", "token_accuracy", ".1%"),
        ):
            base, tuned = (getattr(scores, name) for scores in (self.base, self.tuned))
            if (base, tuned) != (None, None):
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


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
