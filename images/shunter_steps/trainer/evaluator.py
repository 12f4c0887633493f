"""Compares the base model with the tuned one on held-out data, and delivers the best step."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from shunter.api.limits import MAX_ANSWER_CHARACTERS
from shunter_steps.core.step import log
from shunter_steps.data.store import answers_of, store_record
from shunter_steps.trainer.objectives.base import Objective
from shunter_steps.trainer.session import TrainingSession

if TYPE_CHECKING:
    from shunter_steps.trainer.loop import LoopEngine

_NEW_TOKENS, _LONGEST_PROMPT = 48, 1024  # so that generation needs less memory than a step
_EXAMPLES_EXAMINED = 50


class Evaluator:
    """Adds token accuracy and answers to a session's held-out losses. Its calls are collectives."""

    def __init__(self, engine: "LoopEngine", objective: Objective) -> None:
        self._engine, self._objective = engine, objective
        examined = 0 if objective.settings.reads_corpus else _EXAMPLES_EXAMINED
        examples = (objective.held_out[n] for n in range(min(len(objective.held_out), examined)))
        firsts = (pair for example in examples for pair in islice(answers_of(example), 1))
        self._pairs = [pair for pair in firsts if 1 < len(pair[0]) <= _LONGEST_PROMPT]

    def before_training(self, session: TrainingSession) -> None:
        if not session.resume_from:
            found = {"token_accuracy": self._engine.accuracy, "answers": self._answers()}
            session.metadata["base_model"] = found

    def after_training(self, session: TrainingSession) -> dict[str, Any]:
        """Load the best weights if the job asks for them. Returns fields of the `Evaluation`."""
        step = session.last_step
        if self._objective.settings.keep_best and (best := session.best.checkpoint(step)):
            log.info("Delivering step %d, which had the lowest held-out loss", best.step)
            self._engine.load_weights(best)
            session.metadata["held_out_loss"], step = self._engine.evaluate(), best.step
        base = session.metadata.get("base_model", {})  # a checkpoint of 0.1.0 has none
        before, after = base.get("answers", []), self._answers()
        texts = zip(self._prompts(), self._decoded(n for _, n in self._pairs), after, strict=False)
        answers = [
            {"prompt": prompt, "expected": expected, "tuned": tuned}
            | {"base": before[index] if index < len(before) else None}
            for index, (prompt, expected, tuned) in enumerate(texts)
        ]
        return {
            "step": step,
            "base": {"token_accuracy": base.get("token_accuracy")},
            "tuned": {"token_accuracy": self._engine.accuracy},
            "answers": answers,
        }

    def _answers(self) -> list[str]:
        if not (pairs := self._pairs[: self._objective.settings.evaluation_answers]):
            return []
        stop_tokens = store_record(self._objective.workspace.prepared)["stop_tokens"]
        answers = self._engine.generate([prompt for prompt, _ in pairs], _NEW_TOKENS, stop_tokens)
        texts = zip(self._decoded(answers), answers, strict=True)
        return [text if ids[-1] in stop_tokens else _cut(f"{text}…") for text, ids in texts]

    def _decoded(self, sequences: Iterable[list[int]]) -> list[str]:
        return [_cut(text.strip()) for text in self._texts(sequences)]

    def _prompts(self) -> list[str]:
        """The prompts without the lines that all share, such as a system prompt and role names."""
        texts = self._texts(prompt for prompt, _ in self._pairs)
        prompts = [text.strip().splitlines() for text in texts]
        first, last = _shared_lines(prompts), _shared_lines([lines[::-1] for lines in prompts])
        own = ("\n".join(lines[first : len(lines) - last] or lines).strip() for lines in prompts)
        return [_cut(text[::-1])[::-1] for text in own]

    def _texts(self, sequences: Iterable[list[int]]) -> list[str]:
        if not (listed := list(sequences)):
            return []
        texts: list[str] = self._tokenizer.decode_batch(listed)
        return texts

    @cached_property
    def _tokenizer(self) -> Any:
        return Tokenizer.from_file(str(self._objective.workspace.tokenizer / "tokenizer.json"))


def _shared_lines(texts: list[list[str]]) -> int:
    return len(list(takewhile(lambda lines: len(set(lines)) == 1, zip(*texts, strict=False))))


def _cut(text: str) -> str:
    return text if len(text) <= (most := MAX_ANSWER_CHARACTERS) else f"{text[: most - 1]}…"
