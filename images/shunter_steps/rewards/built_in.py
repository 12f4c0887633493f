"""The built-in rewards. Each scores one completion, or gives None where it does not apply."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shunter.training.objectives import GrpoSettings
from shunter_steps.rewards.matching import after_reasoning, final_number

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


@dataclass(frozen=True)
class Completion:
    """A sampled completion, with what `prepare` stored of its row: prompt, answer and columns."""

    text: str
    tokens: Sequence[int]
    row: Mapping[str, Any]

    @property
    def answers(self) -> list[str]:
        """The row's expected answer, or each one of a list."""
        given = self.row["answer"]
        return [
            str(each)
            for each in (given if isinstance(given, list) else [given])
            if each is not None
        ]


Reward = Callable[[Completion], float | None]


def built_in(name: str, settings: GrpoSettings) -> Reward:
    if name == "regex":
        pattern = re.compile(settings.regex or "", re.DOTALL)
        return lambda completion: float(bool(pattern.search(completion.text)))
    if name == "length":
        target, most = settings.target_length, settings.max_completion_length
        return lambda completion: 1 - abs(len(completion.tokens) - target) / most
    if name == "json_schema":
        return _matching_schema(json.loads(settings.json_schema or ""))
    return {"exact_match": _exact_match, "final_number": _final_number}[name]


def _exact_match(completion: Completion) -> float | None:
    expected = [after_reasoning(answer).split() for answer in completion.answers]
    return float(after_reasoning(completion.text).split() in expected) if expected else None


def _final_number(completion: Completion) -> float | None:
    expected = {final_number(answer) for answer in completion.answers} - {None}
    return float(final_number(after_reasoning(completion.text)) in expected) if expected else None


def _matching_schema(schema: Mapping[str, Any]) -> Reward:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    kind = validators.validator_for(schema, Draft202012Validator)
    kind.check_schema(schema)
    validator = kind(schema, registry=Registry())  # which fetches no $ref

    def matches(completion: Completion) -> float:
        text = after_reasoning(completion.text).strip()
        try:
            value = json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
            return float(validator.is_valid(value))
        except (ValueError, RecursionError):
            return 0.0

    return matches
