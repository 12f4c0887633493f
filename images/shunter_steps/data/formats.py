"""Parses a row in any common format (Alpaca, ShareGPT, OpenAI) into a conversation or plain text.

A column that changes the row's meaning is either applied, or named in an error.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from shunter.training.settings import Column, Settings
from shunter_steps.core.step import StepError
from shunter_steps.data.columns import (
    CHOSEN,
    LABELS,
    REJECTED,
    as_flag,
    chosen_columns,
    fields_of,
    is_blank,
)
from shunter_steps.data.messages import (
    MAX_MESSAGES,
    REASONING_KEYS,
    WEIGHT_KEYS,
    Conversation,
    Message,
    Unanswered,
    content_and_reasoning,
    decode_cell,
    how_to_ignore,
    is_trained,
    json_value,
    parse_messages,
    parse_tools,
    reasoning_of,
    without_padded_arguments,
)
from shunter_steps.data.readers import Row

MAX_CHARACTERS = 2_000_000
_TOOLS = ("tools", "functions")
_VARIABLES = ("chat_template_kwargs", "enable_thinking")
_CHAT_COLUMNS = {*_TOOLS, *_VARIABLES, *REASONING_KEYS, "history"}
MEDIA = [
    f"{kind}{ending}"
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
]
_UNSUPPORTED = {
    **dict.fromkeys([*MEDIA, "pixel_values"], "only text can be trained on"),
    **dict.fromkeys(
        ["mask", "loss_mask", "completion_mask", "assistant_masks", "segments"],
        'only a message\'s "weight" can leave something out of the loss',
    ),
    **dict.fromkeys(["tool_calls", "function_call"], "a call belongs in the assistant's message"),
    **dict.fromkeys(["choices", "options", "documents"], "it must be written into the question"),
}
_CHECKED = {*_UNSUPPORTED, *LABELS, *REJECTED, *WEIGHT_KEYS}


class NotForTraining(Exception):
    """The row, or each answer in it, is marked as not for training."""


def is_blank_row(row: Row) -> bool:
    if isinstance(row.value, dict):
        return all(map(is_blank, row.value.values()))
    return row.value is None


def parse_row(row: Row, settings: Settings) -> tuple[Conversation | str, dict[str, bool]]:
    """Return the row's content, and for each of its columns whether it was used."""
    place, ignored = row.place, settings.ignore_fields
    every = fields_of(row.value, place)
    fields = {name: value for name, value in every.items() if name not in ignored}
    if fields.keys() & REJECTED:
        _reject_preference(fields, settings, place)
    columns = chosen_columns(fields, settings.column_map, place)
    others = {name: value for name, value in fields.items() if name not in columns.values()}
    if others.keys() & _CHECKED:
        _check_other_columns(others, "text" in columns, place)
    used = {*columns.values(), *(others.keys() & WEIGHT_KEYS)}
    content: Conversation | str
    if "text" in columns:
        content = cell_text(fields[name := columns["text"]], f'{place}: "{name}"', ignored)
        _check_length(len(content), place)
        if not content.strip():
            raise Unanswered(f"{place} has no text", f'fill in "{name}" or remove the row')
    else:
        content = _conversation(fields, columns, others, settings, place)
        used |= others.keys() & _CHAT_COLUMNS
    return content, {name: name in used for name in every}


def _reject_preference(fields: Mapping[str, Any], settings: Settings, place: str) -> None:
    chose = any("chosen" in name.lower() for name in settings.column_map.values())
    if chose or (fields.get("chosen") and fields["chosen"] == fields.get("messages")):
        return  # the settings or the row say which answer to train on
    for name in REJECTED:
        if not is_blank(fields.get(name)) and as_flag(fields[name]) is not False:
            fix = "set objective=dpo"
            if (chosen := CHOSEN[REJECTED.index(name)]) != "preferred_output":
                alone = f"dataset.column_map={_map_to_chosen(fields, chosen)}"
                fix += f", or to train on the better answer alone, {alone}"
            raise StepError(f'{place} has "{name}", so it is a preference pair; {fix}')


def _map_to_chosen(fields: Mapping[str, Any], chosen: str) -> str:
    """Suggest a column map. The chosen answer may be text, a message or a whole conversation."""
    if not are_messages(answer := as_list(fields.get(chosen))):
        return f"{{output: {chosen}}}"
    prompts = (
        n for n in ("messages", "conversations", "prompt") if are_messages(as_list(fields.get(n)))
    )
    prompt = next(prompts, None) if len(answer) == 1 else None
    return f"{{instruction: {prompt}, output: {chosen}}}" if prompt else f"{{messages: {chosen}}}"


def _check_other_columns(others: Mapping[str, Any], is_text: bool, place: str) -> None:
    for name, value in others.items():
        if name in _UNSUPPORTED and not is_blank(decode_cell(value)):
            raise StepError(
                f'{place} has "{name}", but {_UNSUPPORTED[name]}; {how_to_ignore(name)}'
            )
        # Next to plain text, a number is a class label, such as a review's sentiment.
        bad = ("false",) if is_text else ("false", "no", "0", "0.0", "-1")
        if name in LABELS and str(value).strip().lower() in bad:
            raise StepError(
                f'{place} has "{name}": {str(value).lower()}, so it is an example to avoid; '
                "set objective=kto, or remove such rows, or if "
                f'"{name}" means something else, set dataset.ignore_fields={name}'
            )
    if is_trained(dict(others), place) is False:
        raise NotForTraining


def _conversation(
    fields: Mapping[str, Any],
    columns: Mapping[Column, str],
    others: dict[str, Any],
    settings: Settings,
    place: str,
) -> Conversation:
    ignored = settings.ignore_fields
    messages = _turns(fields, columns, place, ignored)
    if not any(message.role == "assistant" for message in messages):
        raise Unanswered(f"{place} has no answer", 'add an "assistant" message or remove the row')
    conversation = Conversation(messages)
    if others.keys() & _CHAT_COLUMNS:
        conversation = _with_chat_columns(messages, dict(others), place, ignored)
        messages = conversation.messages
    if settings.new_system_prompt is not None:
        rest = [message for message in messages if message.role != "system"]
        messages[:] = [Message("system", settings.new_system_prompt), *rest]
    elif name := columns.get("system"):
        system = cell_text(fields[name], f'{place}: "{name}"', ignored)
        if system.strip() and messages[0].role != "system":
            messages.insert(0, Message("system", system))
        _require_within(messages, name, system, place)
    for name in others.keys() & {"input", "context"}:
        _require_within(messages, name, decode_cell(others[name]), place)
    _check_messages(conversation, settings, place)
    return conversation


def _turns(
    fields: Mapping[str, Any], columns: Mapping[Column, str], place: str, ignored: Collection[str]
) -> list[Message]:
    def messages_in(role: Column) -> list[Message]:
        return parse_messages(as_list(fields[columns[role]]), columns[role], place, ignored)

    if "messages" in columns:
        return messages_in("messages")
    roles: tuple[Column, ...] = ("instruction", "input", "output")
    cells = {role: fields[columns[role]] for role in roles if role in columns}
    filled = [role for role, cell in cells.items() if not is_blank(cell)]
    if len(filled) > 1 and all(are_messages(as_list(cells[role])) for role in filled):
        prompt = [message for role in filled if role != "output" for message in messages_in(role)]
        # An answer within the prompt is context, unless it is marked otherwise.
        prompt = [m if m.trained or not m.is_target else replace(m, trained=False) for m in prompt]
        return prompt + (messages_in("output") if "output" in filled else [])
    instruction, context, answer = (
        cell_text(cells.get(role), f'{place}: "{columns.get(role)}"', ignored) for role in roles
    )
    if not answer.strip():
        column = columns.get("output", "output")
        raise Unanswered(f"{place} has no answer", f'fill in "{column}" or remove the row')
    if not (question := "\n\n".join(part for part in (instruction, context) if part.strip())):
        column = columns.get("instruction") or columns.get("input", "instruction")
        raise Unanswered(f"{place} has no question", f'fill in "{column}" or remove the row')
    return [Message("user", question), Message("assistant", answer)]


def _with_chat_columns(
    messages: list[Message], others: dict[str, Any], place: str, ignored: Collection[str]
) -> Conversation:
    last = max(n for n, message in enumerate(messages) if message.role == "assistant")
    reasoning = reasoning_of(others, place, messages[last].reasoning)
    if reasoning.strip() not in messages[last].content:
        messages[last] = replace(messages[last], reasoning=reasoning)
    start = int(messages[0].role == "system")
    messages[start:start] = _history(decode_cell(others.get("history")), place, ignored)
    tools = [t for name in _TOOLS for t in parse_tools(others.get(name), f'{place}: "{name}"')]
    messages = [without_padded_arguments(m, tools) if m.calls else m for m in messages]
    return Conversation(messages, tools, _variables(others, place))


def _history(value: Any, place: str, ignored: Collection[str]) -> list[Message]:
    """Read Alpaca's earlier turns: pairs of a question and its answer, or messages."""
    if isinstance(value, list) and not are_messages(value):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            raise StepError(f'{place}: "history" must be a JSON list of [question, answer] pairs')
        value = [
            {"role": role, "content": content}
            for pair in value
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return parse_messages(value, "history", f'{place}, "history"', ignored)


def _variables(others: Mapping[str, Any], place: str) -> dict[str, Any]:
    within = f'{place}: "chat_template_kwargs"'
    given = decode_cell(others.get("chat_template_kwargs"))
    if not isinstance(given := {} if is_blank(given) else given, dict):
        raise StepError(f'{within} must be a JSON object, like {{"enable_thinking": false}}')
    variables = {name: item for name, item in given.items() if not is_blank(item)}
    if not is_blank(thinks := variables.get("enable_thinking", others.get("enable_thinking"))):
        if (flag := as_flag(thinks)) is None:
            raise StepError(f'{place}: "enable_thinking" must be true or false')
        variables["enable_thinking"] = flag
    return dict(json_value(variables, within))


def _require_within(messages: list[Message], column: str, value: Any, place: str) -> None:
    """Raise unless the column is empty or only repeats text that is in the messages."""
    if not is_blank(value) and not any(str(value).strip() in m.content for m in messages):
        problem = f'has "{column}", which is not in its messages; add it to them'
        raise StepError(f"{place} {problem}, or {how_to_ignore(column)}")


def _check_messages(conversation: Conversation, settings: Settings, place: str) -> None:
    messages = conversation.messages
    if messages[0].role == "assistant":
        raise Unanswered(f"{place} starts with an answer", 'put a "user" or "system" message first')
    if len(messages) > MAX_MESSAGES + 1:  # a system message may have been added
        raise StepError(f"{place} has over {MAX_MESSAGES:,} messages; split it")
    characters = len(json.dumps(conversation.tools)) if conversation.tools else 0
    for message in messages:
        characters += len(message.content) + len(message.reasoning)
        characters += len(repr(message.calls)) if message.calls else 0
        if message.trained and message.role != "assistant" and not settings.train_on_input:
            raise StepError(
                f"{place} marks a {message.role} message to be trained on, by its weight; set "
                "dataset.train_on_input=true, or name that key in dataset.ignore_fields"
            )
    _check_length(characters, place)
    if not any(message.is_target for message in messages):
        raise NotForTraining


def _check_length(characters: int, place: str) -> None:
    if characters > MAX_CHARACTERS:
        raise StepError(f"{place} is over {MAX_CHARACTERS:,} characters long; split it")


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in value
    )


def as_list(cell: Any) -> Any:
    """Decode a cell, and wrap a single message in a list."""
    return [value] if are_messages([value := decode_cell(cell)]) else value


def cell_text(value: Any, place: str, ignored: Collection[str]) -> str:
    content, reasoning = content_and_reasoning(value, place, ignored)
    if reasoning:
        raise StepError(f'{place} has a reasoning part; move it to a column "reasoning"')
    return content
