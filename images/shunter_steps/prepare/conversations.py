"""Turns an Alpaca or `messages` row into a conversation."""

from collections.abc import Mapping
from typing import Any

from shunter.api.settings import Column, Settings
from shunter_steps.prepare.rows import Row
from shunter_steps.step import StepError

MAX_MESSAGES = 1000
MAX_CHARACTERS = 2_000_000
_ROLES = ("system", "user", "assistant", "tool")

Conversation = list[dict[str, str]]


class Unanswered(StepError):
    """The row is well formed, but there is nothing in it to learn."""


def conversation_of(row: Row, settings: Settings) -> Conversation | None:
    """None for a blank row."""
    if row.value is None:
        return None
    columns = _fields(row.value, row.place)
    if all(_is_blank(value) for value in columns.values()):
        return None
    for column in settings.column_map.values():
        if column.strip().lower() not in columns:
            raise StepError(f'{row.place} has no column "{column}"; correct dataset.column_map')
    if settings.column_map:
        columns = _renamed(columns, settings.column_map)
    _refuse_unread(columns, row.place)

    if columns.get("messages") is not None:
        conversation = _from_messages(columns["messages"], row.place)
        system = _text(columns.get("system"), f'{row.place}: "system"')
        if system.strip() and conversation[0]["role"] != "system":
            conversation.insert(0, {"role": "system", "content": system})
    elif "instruction" in columns or {"input", "output"} <= columns.keys():
        conversation = _from_alpaca(columns, row.place)
    else:
        raise StepError(
            f"{row.place} has the columns {', '.join(list(columns)[:20])}; it needs instruction "
            "and output, or messages. Name yours like dataset.column_map={input: q, output: a}"
        )
    if sum(len(message["content"]) for message in conversation) > MAX_CHARACTERS:
        raise StepError(f"{row.place} is over {MAX_CHARACTERS:,} characters long; split it")
    if settings.new_system_prompt is not None:
        rest = [message for message in conversation if message["role"] != "system"]
        return [{"role": "system", "content": settings.new_system_prompt}, *rest]
    return conversation


def _renamed(columns: dict[str, Any], column_map: Mapping[Column, str]) -> dict[str, Any]:
    sources: dict[str, str] = {key: name.strip().lower() for key, name in column_map.items()}
    replaced = {*sources.values(), *(["messages"] if "output" in sources else [])}
    kept = {name: value for name, value in columns.items() if name not in replaced}
    return kept | {key: columns[name] for key, name in sources.items()}


def _refuse_unread(fields: dict[str, Any], place: str) -> None:
    """Other trainers give these a meaning, so passing over them would train the wrong thing."""
    for name in ("history", "tool_calls", "reasoning_content"):
        if not _is_blank(fields.get(name)):
            raise StepError(f'{place}: "{name}" is not supported; write it into "messages" as text')


def _from_alpaca(columns: dict[str, Any], place: str) -> Conversation:
    system, instruction, context, answer = (
        _text(columns.get(key), f'{place}: "{key}"')
        for key in ("system", "instruction", "input", "output")
    )
    if not answer.strip():
        raise Unanswered(f'{place} has no answer; fill in "output" or remove the row')
    if not (question := "\n\n".join(part for part in (instruction, context) if part.strip())):
        raise StepError(f'{place} has no question; fill in "instruction" or remove the row')
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return [{"role": role, "content": text} for role, text in turns if text.strip()]


def _from_messages(messages: Any, place: str) -> Conversation:
    if not isinstance(messages, list):
        raise StepError(f'{place}: "messages" must be a list of {{"role", "content"}}')
    if len(messages) > MAX_MESSAGES:
        raise StepError(f"{place} has over {MAX_MESSAGES:,} messages; split it")
    conversation = []
    for number, message in enumerate(messages, 1):
        where = f"{place}, message {number}"
        fields = _fields(message, where)
        role = str(fields.get("role")).strip().lower()
        if role not in _ROLES:
            raise StepError(f'{where}: "role" must be one of {", ".join(_ROLES)}')
        _refuse_unread(fields, where)
        if str(fields.get("weight")) in ("0", "0.0"):
            raise StepError(f'{where}: "weight" is not supported; every answer is trained on')
        content = _text(fields.get("content"), f'{where}: "content"')
        if role == "assistant" and not content.strip():
            raise Unanswered(f'{where} has no answer; fill in "content" or remove the row')
        if role == "user" and not content.strip():
            raise StepError(f'{where} has no question; fill in "content" or remove the row')
        conversation.append({"role": role, "content": content})
    while conversation and conversation[-1]["role"] != "assistant":
        conversation.pop()  # nothing is learnt from what follows the last answer
    if not conversation:
        raise Unanswered(f'{place} has no answer; add an "assistant" message or remove the row')
    if conversation[0]["role"] == "assistant":
        raise StepError(f'{place} starts with an answer; put a "user" or "system" message first')
    return conversation


def _fields(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StepError(f'{place} must be an object with named fields, like {{"name": ...}}')
    fields = {str(key).strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        raise StepError(f"{place} has fields that differ only in case or spaces; keep one of each")
    return fields


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _text(value: Any, place: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(_text(part["text"], place) for part in value)
    if isinstance(value, list | dict):
        raise StepError(f"{place} must be text, not a list or an object")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise StepError(f"{place} holds half of a \\uD800-\\uDFFF pair; remove it") from None
    return text
