"""Turns a row, in any of the usual forms, into a conversation or a plain text."""

from collections.abc import Mapping
from typing import Any

from shunter.api.settings import Column, Settings
from shunter_steps.prepare.columns import chosen_columns, fields_of, is_blank
from shunter_steps.prepare.json_rows import DECODER
from shunter_steps.prepare.text_files import Row
from shunter_steps.step import StepError

MAX_MESSAGES = 1000
MAX_CHARACTERS = 2_000_000
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",  # ShareGPT's
}

Conversation = list[dict[str, str]]


class Unanswered(StepError):
    """The row is well formed, but lacks a question or an answer."""


def is_blank_row(row: Row) -> bool:
    if isinstance(row.value, dict):
        return all(map(is_blank, row.value.values()))
    return row.value is None


def content_of(row: Row, settings: Settings) -> Conversation | str:
    fields = fields_of(row.value, row.place)
    _refuse_unread(fields, row.place)
    columns = chosen_columns(fields, settings.column_map, row.place)
    if "text" in columns:
        text = _text(fields[columns["text"]], f'{row.place}: "{columns["text"]}"')
        _check_length(len(text), row.place)
        if not text.strip():
            raise Unanswered(
                f'{row.place} has no text; fill in "{columns["text"]}" or remove the row'
            )
        return text
    conversation = _conversation(fields, columns, row.place)
    _check_length(sum(len(message["content"]) for message in conversation), row.place)
    if settings.new_system_prompt is not None:
        rest = [message for message in conversation if message["role"] != "system"]
        return [{"role": "system", "content": settings.new_system_prompt}, *rest]
    return conversation


def _conversation(
    fields: dict[str, Any], columns: Mapping[Column, str], place: str
) -> Conversation:
    cells = {role: fields[name] for role, name in columns.items()}
    halves = [
        _unpacked(cells.get("instruction") or cells.get("input")),
        _unpacked(cells.get("output")),
    ]
    if "messages" in cells:
        conversation = _from_messages(_unpacked(cells["messages"]), columns["messages"], place)
    elif all(map(_are_messages, halves)):
        conversation = _from_messages([m for half in halves for m in half or []], "prompt", place)
    else:
        conversation = _from_pair(cells, columns, place)
    system = _text(cells.get("system"), f'{place}: "{columns.get("system")}"')
    if system.strip() and conversation[0]["role"] != "system":
        conversation.insert(0, {"role": "system", "content": system})
    return conversation


def _check_length(characters: int, place: str) -> None:
    if characters > MAX_CHARACTERS:
        raise StepError(f"{place} is over {MAX_CHARACTERS:,} characters long; split it")


def _refuse_unread(fields: dict[str, Any], place: str) -> None:
    """Other trainers give these a meaning, so passing over them would train the wrong thing."""
    for name in ("history", "tool_calls", "reasoning_content"):
        if not is_blank(_unpacked(fields.get(name))):
            raise StepError(f'{place}: "{name}" is not supported; write it into "messages" as text')


def _from_pair(
    cells: Mapping[Column, Any], columns: Mapping[Column, str], place: str
) -> Conversation:
    roles: tuple[Column, ...] = ("instruction", "input", "output")
    instruction, context, answer = (
        _text(cells.get(role), f'{place}: "{columns.get(role)}"') for role in roles
    )
    if not answer.strip():
        column = columns.get("output", "output")
        raise Unanswered(f'{place} has no answer; fill in "{column}" or remove the row')
    if not (question := "\n\n".join(part for part in (instruction, context) if part.strip())):
        column = columns.get("instruction") or columns.get("input", "instruction")
        raise Unanswered(f'{place} has no question; fill in "{column}" or remove the row')
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in value)


def _unpacked(cell: Any) -> Any:
    """A spreadsheet holds a conversation as JSON in one cell."""
    try:
        return DECODER.decode(cell) if isinstance(cell, str) and cell.lstrip()[:1] == "[" else cell
    except (ValueError, RecursionError):
        return cell


def _from_messages(messages: Any, column: str, place: str) -> Conversation:
    if is_blank(messages):
        messages = []
    if not isinstance(messages, list):
        raise StepError(f'{place}: "{column}" must be a JSON list of {{"role", "content"}}')
    if len(messages) > MAX_MESSAGES:
        raise StepError(f"{place} has over {MAX_MESSAGES:,} messages; split it")
    conversation = [_message(m, f"{place}, message {n}") for n, m in enumerate(messages, 1)]
    while conversation and conversation[-1]["role"] != "assistant":
        conversation.pop()  # nothing is learnt from what follows the last answer
    if not conversation:
        raise Unanswered(f'{place} has no answer; add an "assistant" message or remove the row')
    if conversation[0]["role"] == "assistant":
        raise Unanswered(f'{place} starts with an answer; put a "user" or "system" message first')
    return conversation


def _message(message: Any, place: str) -> dict[str, str]:
    fields = fields_of(message, place)
    speaker, words = ("from", "value") if fields.get("from") else ("role", "content")
    if not (role := _ROLES.get(str(fields.get(speaker)).strip().lower())):
        raise StepError(f'{place}: "{speaker}" must be one of {", ".join(_ROLES)}')
    _refuse_unread(fields, place)
    if str(fields.get("weight")) in ("0", "0.0"):
        raise StepError(f'{place}: "weight" is not supported; every answer is trained on')
    content = _text(fields.get(words), f'{place}: "{words}"')
    if role == "assistant" and not content.strip():
        raise Unanswered(f'{place} has no answer; fill in "{words}" or remove the row')
    if role == "user" and not content.strip():
        raise Unanswered(f'{place} has no question; fill in "{words}" or remove the row')
    return {"role": role, "content": content}


def _text(value: Any, place: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(_text(part["text"], place) for part in value)
    if isinstance(value, list | dict | bytes):
        raise StepError(f"{place} must be text, not a list, an object or bytes")
    text = (
        ""
        if value is None or value != value
        else str(value).lower()
        if isinstance(value, bool)
        else str(value)
    )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise StepError(f"{place} holds half of a \\uD800-\\uDFFF pair; remove it") from None
    return text
