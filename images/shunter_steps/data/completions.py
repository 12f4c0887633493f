"""Encodes the rows of DPO, KTO and GRPO: a prompt with two completions, with one, or with none.

Each prompt and completion becomes a conversation, which is then read as fine-tuning reads one.
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from shunter.training.objectives import PostTrainingSettings
from shunter.training.settings import Column, Settings
from shunter_steps.core.step import StepError
from shunter_steps.data.chat_template import ChatTemplate, Rendered
from shunter_steps.data.columns import (
    CHOSEN,
    LABELS,
    NAMES,
    REJECTED,
    as_flag,
    fields_of,
    is_blank,
    normalize_name,
)
from shunter_steps.data.formats import (
    MAX_CHARACTERS,
    MEDIA,
    are_messages,
    as_list,
    cell_text,
    parse_row,
)
from shunter_steps.data.messages import WEIGHT_KEYS, Conversation, Unanswered, decode_cell
from shunter_steps.data.preparation import EncodedRow
from shunter_steps.data.readers import Row, with_numbers

_QUESTIONS = (*NAMES["instruction"], "problem", "query")
_ANSWERS = ("answer", "ground_truth", "solution", "output", "completion", "response", "target")
# Any other column of a GRPO row is for the rewards.
_PART_OF_A_PROMPT = {
    *(*NAMES["system"], "history", "tools", "functions"),
    *("chat_template_kwargs", "enable_thinking", *MEDIA, *WEIGHT_KEYS),
}
_ASSISTANT = ("assistant", "gpt", "function_call", "tool_call")
Messages = list[dict[str, Any]]


def encode_pair(row: Row, template: ChatTemplate, settings: Settings) -> EncodedRow:
    """For DPO: the chosen sequence, and then the rejected one."""
    reader = _RowReader(row, template, settings)
    return reader.encoded(_pair(reader))


def encode_labelled(row: Row, template: ChatTemplate, settings: Settings) -> EncodedRow:
    """For KTO: a sequence with its label. A pair gives a desirable and an undesirable one."""
    reader = _RowReader(row, template, settings)
    if reader.has("rejected", REJECTED):
        texts, labels = _pair(reader), [True, False]
    else:
        name, label = reader.take("label", LABELS)
        if (flag := False if str(label).strip() == "-1" else as_flag(label)) is None:
            found = f'"{name}" is {str(label)[:40]}' if name else f"it has only {reader.listed}"
            raise StepError(f'{row.place} needs a "label" of true or false, but {found}')
        name, answer = reader.take("output", NAMES["output"])
        texts, labels = reader.completed({name: answer} if name else {}), [flag]
    return reader.encoded(
        replace(
            text,
            fields=b"true" if label else b"false",
            features=(*text.features, *([] if label else ["undesirable"])),
        )
        for text, label in zip(texts, labels, strict=True)
    )


def encode_prompt(row: Row, template: ChatTemplate, settings: Settings) -> EncodedRow:
    """For GRPO: a prompt, with the row's columns and its expected answer for the rewards."""
    reader = _RowReader(row, template, settings)
    name, answer = reader.take("output", _ANSWERS)
    if not (prompt := reader.prompt()):
        problem = f"has the columns {reader.listed}, and no prompt"
        fix = "name its column like dataset.column_map={instruction: q}"
        raise Unanswered(f"{row.place} {problem}", fix)
    reader.keep_only(_PART_OF_A_PROMPT)
    if not isinstance(prompt, str) and _is_answer(prompt[-1]):
        *prompt, last = prompt
        answer = answer if name else [last]
    if are_messages(messages := as_list(answer)):
        answer = _lowered(messages[-1]).get("content", _lowered(messages[-1]).get("value"))
    if isinstance(prompt, str) and reader.is_plain(prompt):
        text = Rendered(prompt, [], is_plain=True)
    else:
        stand_in = [{"role": "assistant", "content": "a"}]
        conversation = reader.conversation([*_as_messages(prompt, "user"), *stand_in])
        whole = reader.rendered(conversation, len(conversation.messages) - 1)
        start = (whole.answers or [])[0][0]
        text = Rendered(whole.text[:start], [], features=whole.features)
        if not isinstance(prompt, str):
            prompt = [{"role": m.role, "content": m.content} for m in conversation.messages[:-1]]
    expected = (
        None if is_blank(answer) else answer if isinstance(answer, str) else with_numbers(answer)
    )
    fields = {"prompt": prompt, "answer": expected, "columns": with_numbers(row.value)}
    return reader.encoded([replace(text, fields=json.dumps(fields, default=str).encode())])


def _pair(reader: "_RowReader") -> list[Rendered]:
    answers = dict([reader.take("chosen", CHOSEN), reader.take("rejected", REJECTED)])
    if "" in answers:
        problem = f'has the columns {reader.listed}; it needs "chosen" and "rejected"'
        fix = "name yours like dataset.column_map={chosen: good, rejected: bad}"
        labelled = ", or for rows with a label set objective=kto" * reader.has("label", LABELS)
        raise StepError(f"{reader.place} {problem}; {fix}{labelled}")
    return reader.completed(answers)


class _RowReader:
    """A row, whose columns are taken one by one. Those left over go with its conversations."""

    def __init__(self, row: Row, template: ChatTemplate, settings: Settings) -> None:
        assert isinstance(settings, PostTrainingSettings)
        self.place, self._template, self._settings = row.place, template, settings
        every = fields_of(row.value, row.place)
        self.listed, self._is_used = ", ".join(list(every)[:20]), dict.fromkeys(every, False)
        self._rest = {n: value for n, value in every.items() if n not in settings.ignore_fields}
        self._mapped = {role: normalize_name(name) for role, name in settings.column_map.items()}
        for name in self._mapped.values():
            if name not in every:
                problem = f'has no column "{name}", only {self.listed}'
                raise StepError(f"{row.place} {problem}; correct dataset.column_map")
        if (
            isinstance(request := decode_cell(self._rest.get("input")), dict)
            and "messages" in request
        ):
            del self._rest["input"]  # OpenAI's layout
            self._rest, self._is_used["input"] = self._rest | request, True

    def has(self, role: Column, names: Iterable[str]) -> bool:
        return any(not is_blank(self._rest.get(name)) for name in self._candidates(role, names))

    def take(self, role: Column, names: Iterable[str]) -> tuple[str, Any]:
        """The name and the value of the first such column, preferably a filled one. Or "", None."""
        present = [name for name in self._candidates(role, names) if name in self._rest]
        if not (name := min(present, key=lambda name: is_blank(self._rest[name]), default="")):
            return "", None
        self._is_used[name] = True
        return name, self._rest.pop(name)

    def keep_only(self, names: set[str]) -> None:
        kept = {*names, self._mapped.get("system")}
        self._rest = {name: value for name, value in self._rest.items() if name in kept}

    def prompt(self) -> Messages | str:
        """The prompt as messages or as text. Empty if the row has none."""
        is_named = self._mapped.keys() & {"instruction", "input"}
        if self.has("messages", NAMES["messages"]) and not is_named:
            name, value = self.take("messages", NAMES["messages"])
            if not are_messages(value := as_list(value)):
                raise StepError(
                    f'{self.place}: "{name}" must be a JSON list of {{"role", "content"}}'
                )
            return list(map(decode_cell, value))
        name, value = self.take("instruction", _QUESTIONS)
        if are_messages(messages := as_list(value)):
            return list(map(decode_cell, messages))
        parts = [(name, value)]
        if name != "prompt" or "input" in self._mapped:  # which is whole, as in TRL
            parts.append(self.take("input", NAMES["input"]))
        return "\n\n".join(filter(str.strip, (self._text(*part) for part in parts)))

    def is_plain(self, prompt: str) -> bool:
        return self._settings.plain_text or self._template.is_formatted(prompt)

    def completed(self, answers: Mapping[str, Any]) -> list[Rendered]:
        """The prompt with each of these completions. With none, the prompt ends in its own."""
        sides = [self._completion(name, value) for name, value in answers.items()]
        is_whole = sides and all(
            isinstance(side, list) and not _is_answer(side[0]) for side in sides
        )
        prompt = [] if is_whole else self.prompt()
        texts = [side for side in sides if isinstance(side, str)]
        if isinstance(prompt, str) and texts and (not prompt or self.is_plain(prompt)):
            return self._plain(prompt, texts, len(sides))
        context = _as_messages(prompt, "user")
        conversations = [
            self.conversation([*context, *_as_messages(side, "assistant")])
            for side in sides or [[]]
        ]
        start = self._first_trained(
            conversations,
            len(sides[0]) if sides and isinstance(sides[0], list) and not is_whole else 1,
        )
        return [self.rendered(conversation, start) for conversation in conversations]

    def conversation(self, messages: Messages) -> Conversation:
        columns = {"messages": "messages"} | {
            k: v for k, v in self._mapped.items() if k == "system"
        }
        settings = self._settings.model_copy(update={"column_map": columns})
        found, used = parse_row(Row(self.place, self._rest | {"messages": messages}), settings)
        self._is_used |= {name: True for name in self._rest.keys() & self._is_used if used[name]}
        assert isinstance(found, Conversation)
        return found

    def rendered(self, conversation: Conversation, start: int) -> Rendered:
        """The conversation as one text, whose targets are the answers from message `start` on."""
        messages = conversation.messages
        if not any(message.is_target for message in messages[start:]):
            raise Unanswered(f"{self.place} has no answer", "add one after the prompt")
        context = [
            replace(m, trained=False) if m.role == "assistant" else m for m in messages[:start]
        ]
        whole = replace(conversation, messages=[*context, *messages[start:]])
        text, *others = self._template.render(whole, self.place)
        if others:
            problem = "has a completion of several answers, which the chat template rewrites"
            raise StepError(f"{self.place} {problem}; move all but the last into the prompt")
        return replace(text, features=tuple(name for name in text.features if name != "masked"))

    def encoded(self, texts: Iterable[Rendered]) -> EncodedRow:
        return EncodedRow(list(texts), self._is_used)

    def _candidates(self, role: Column, names: Iterable[str]) -> list[str]:
        if role in self._mapped:
            return [self._mapped[role]]
        return [name for name in names if name not in self._mapped.values()]

    def _text(self, name: str, value: Any) -> str:
        text = cell_text(value, f'{self.place}: "{name}"', self._settings.ignore_fields)
        if len(text) > MAX_CHARACTERS:
            raise StepError(f"{self.place} is over {MAX_CHARACTERS:,} characters long; shorten it")
        return text

    def _completion(self, name: str, value: Any) -> Messages | str:
        if are_messages(messages := as_list(value)):
            return list(map(decode_cell, messages))
        if is_blank(value) or not (text := self._text(name, value)).strip():
            raise Unanswered(f"{self.place} has no answer", f'fill in "{name}" or remove the row')
        return text

    def _first_trained(self, conversations: list[Conversation], length: int) -> int:
        """The index of the completions' first message. One alone has the last `length`."""
        first, *others = (conversation.messages for conversation in conversations)
        if not others:
            return len(first) - length
        shared = min(len(first), len(others[0])) - 1
        start = next((n for n in range(shared) if first[n] != others[0][n]), shared)
        if first[start].role != "assistant" or others[0][start].role != "assistant":
            problem = "has a chosen and a rejected conversation with different prompts"
            raise StepError(f"{self.place} {problem}; make them differ first in an answer")
        return start

    def _plain(self, prompt: str, texts: list[str], count: int) -> list[Rendered]:
        """Texts without a chat template. Without a prompt, the words that they share are one."""
        if len(texts) < count:
            raise StepError(f"{self.place} has an answer as text and one as messages; use one form")
        start = len(prompt)
        if not prompt and count > 1:
            shared = os.path.commonprefix(texts)[: min(map(len, texts)) - 1]  # noqa: RUF071
            start = len(shared.rstrip() if shared[-1:].isspace() else shared.rpartition(" ")[0])
        if not start:
            problem = f"has the columns {self.listed}, and no text for a prompt"
            raise Unanswered(f"{self.place} {problem}", 'give it one in a column "prompt"')
        return [Rendered(prompt + t, [(start, len(prompt + t))], is_plain=True) for t in texts]


def _as_messages(value: Messages | str, role: str) -> Messages:
    return [{"role": role, "content": value}] * bool(value) if isinstance(value, str) else value


def _lowered(message: Any) -> dict[str, Any]:
    return {normalize_name(k): v for k, v in message.items()} if isinstance(message, dict) else {}


def _is_answer(message: Any) -> bool:
    fields = _lowered(message)
    return str(fields.get("from") or fields.get("role")).strip().lower() in _ASSISTANT
