"""Compares the base model with the tuned one on held-out data, and delivers the best step."""

from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from shunter.protocol.evaluation import shortened
from shunter_steps.core.step import log
from shunter_steps.data.store import store_record
from shunter_steps.trainer.held_out import if_finite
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
        firsts = filter(None, map(objective.question, examples))
        self._pairs = [pair for pair in firsts if 1 < len(pair[0]) <= _LONGEST_PROMPT]

    def before_training(self, session: TrainingSession) -> None:
        if not session.resume_from:
            found = self._scores() | {"answers": self._answers()}
            session.metadata["base_model"] = found

    def after_training(self, session: TrainingSession) -> dict[str, Any]:
        """Load the best weights if the job asks for them. Returns fields of the `Evaluation`."""
        step = session.last_step
        if self._objective.settings.keep_best and (best := session.best.checkpoint(step)):
            log.info("Delivering step %d, which had the lowest held-out loss", best.step)
            self._engine.load_weights(best)
            session.metadata["held_out_loss"], step = self._engine.evaluate()["loss"], best.step
        base = session.metadata.get("base_model", {})  # a checkpoint of 0.1.0 has none
        before, after = base.get("answers", []), self._answers()
        wanted = [
            shortened(n) if isinstance(n, str) else self._decoded([n])[0] for _, n in self._pairs
        ]
        texts = zip(self._prompts(), wanted, after, strict=False)
        answers = [
            {"prompt": prompt, "expected": expected, "tuned": tuned}
            | {"base": before[index] if index < len(before) else None}
            for index, (prompt, expected, tuned) in enumerate(texts)
        ]
        return {
            "step": step,
            "base": base,
            "tuned": self._scores(),
            "answers": answers,
        }

    def _scores(self) -> dict[str, Any]:
        return {name: if_finite(value) for name, value in self._engine.scores.items()}

    def _answers(self) -> list[str]:
        if not (pairs := self._pairs[: self._objective.settings.evaluation_answers]):
            return []
        stop_tokens = store_record(self._objective.workspace.prepared)["stop_tokens"]
        answers = self._engine.generate([prompt for prompt, _ in pairs], _NEW_TOKENS, stop_tokens)
        texts = zip(self._decoded(answers), answers, strict=True)
        return [text if ids[-1] in stop_tokens else shortened(f"{text}…") for text, ids in texts]

    def _decoded(self, sequences: Iterable[list[int]]) -> list[str]:
        return [shortened(text.strip()) for text in self._texts(sequences)]

    def _prompts(self) -> list[str]:
        """The prompts without the lines that all share, such as a system prompt and role names."""
        texts = self._texts(prompt for prompt, _ in self._pairs)
        prompts = [text.strip().splitlines() for text in texts]
        first, last = _shared_lines(prompts), _shared_lines([lines[::-1] for lines in prompts])
        own = ("\n".join(lines[first : len(lines) - last] or lines).strip() for lines in prompts)
        return [shortened(text, keep_end=True) for text in own]

    def _texts(self, sequences: Iterable[list[int]]) -> list[str]:
        if not (listed := list(sequences)):
            return []
        texts: list[str] = self._objective.tokenizer.decode_batch(listed)
        return texts


def _shared_lines(texts: list[list[str]]) -> int:
    return len(list(takewhile(lambda lines: len(set(lines)) == 1, zip(*texts, strict=False))))
