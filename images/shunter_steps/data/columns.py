"""Finds which of a row's columns hold the question, the answer, the conversation or the text."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shunter.training.settings import Column
from shunter_steps.core.step import StepError

NAMES: dict[Column, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction", "prompt", "question"),
    "input": ("input", "context"),
    "output": ("output", "completion", "answer", "response"),
    "system": ("system", "system_prompt"),
    "text": ("text",),
}
CHOSEN = ("chosen", "chosen_response", "chosen_messages", "response_chosen", "preferred_output")
REJECTED = tuple(name.replace("chosen", "rejected").replace("pref", "non_pref") for name in CHOSEN)
LABELS = ("label", "kto_tag")
_KNOWN = {*(name for names in NAMES.values() for name in names), *CHOSEN, *REJECTED, "problem"}
_FORMATS = "instruction and output, prompt and completion, question and answer, messages, or text"
_MAP_HINT = "Name yours like dataset.column_map={input: q, output: a}"


def normalize_name(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_")


def is_known_column(name: str) -> bool:
    return normalize_name(name) in _KNOWN


def fields_of(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StepError(f'{place} must be an object with named fields, like {{"name": ...}}')
    fields = {normalize_name(key): item for key, item in value.items()}
    if len(fields) < len(value):
        raise StepError(f"{place} has fields that differ only in case or spaces; keep one of each")
    return fields


def is_blank(value: Any) -> bool:
    """True for an empty value, and for NaN, which pandas writes for a missing one."""
    if isinstance(value, str):
        return not value.strip()
    return value in (None, [], {}) or value != value


def as_flag(value: Any) -> bool | None:
    """Read true or false, 1 or 0, as JSON or a spreadsheet spells it. None for anything else."""
    text = str(value).strip().lower()
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return {"true": True, "yes": True, "false": False, "no": False}.get(text)


def chosen_columns(
    fields: Mapping[str, Any], column_map: Mapping[Column, str], place: str
) -> dict[Column, str]:
    """Choose the columns of one format: a conversation, a question and answer, or plain text."""
    mapped = {role: normalize_name(name) for role, name in column_map.items()}
    listed = ", ".join(list(fields)[:20])
    for name in mapped.values():
        if name not in fields:
            problem = f'has no column "{name}", only {listed}'
            raise StepError(f"{place} {problem}; correct dataset.column_map")
    found = {
        role: [mapped[role]] if role in mapped else _candidates(names, fields, mapped)
        for role, names in NAMES.items()
    }
    if not (roles := _format_roles(found, mapped, fields, place)):
        raise StepError(f"{place} has the columns {listed}; it needs {_FORMATS}. {_MAP_HINT}")
    for role in roles:
        if len(found[role]) > 1:
            fix = f"choose one, as in dataset.column_map={{{role}: {found[role][0]}}}"
            problem = f"the {role} could be {' or '.join(found[role])}"
            raise StepError(f"{place} has the columns {listed}, and {problem}; {fix}")
    return {role: found[role][0] for role in roles if found[role]}


def _candidates(
    names: tuple[str, ...], fields: Mapping[str, Any], mapped: Mapping[Column, str]
) -> list[str]:
    """Return the matching columns. Filled ones win, as a file of mixed formats has empty cells."""
    present = [name for name in names if name in fields and name not in mapped.values()]
    return [name for name in present if not is_blank(fields[name])] or present[:1]


def _format_roles(
    found: Mapping[Column, list[str]],
    mapped: Mapping[Column, str],
    fields: Mapping[str, Any],
    place: str,
) -> tuple[Column, ...]:
    chat: tuple[Column, ...] = ("system", "messages")
    pair: tuple[Column, ...] = ("system", "instruction", "input", "output")
    if "messages" in mapped or "text" in mapped:
        return chat if "messages" in mapped else ("text",)
    if mapped.keys() & {"instruction", "input", "output"}:
        return pair
    messages, output = (
        next((name for name in found[role] if not is_blank(fields[name])), None)
        for role in ("messages", "output")
    )
    asks = found["instruction"] or found["input"]
    if messages and output and asks:
        choices = f"{{messages: {messages}}} or {{output: {output}}}"
        problem = f"has both {messages} and {asks[0]} with {output}"
        raise StepError(f"{place} {problem}; choose with dataset.column_map={choices}")
    if messages:
        return chat
    if (asks and found["output"]) or (found["instruction"] == ["instruction"] and len(fields) == 1):
        return pair
    if found["messages"]:
        return chat
    # Next to a question or an answer, a text column is probably the pair's other half.
    return ("text",) if found["text"] and not asks and not found["output"] else ()
