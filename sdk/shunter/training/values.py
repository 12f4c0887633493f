"""Parsers for the values of `key=value` settings. Each raises a ValueError that shows the form."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from shunter.api.core import amount

SPLIT = re.compile(r"(?P<name>\w+)(?:\[(?P<start>-?\d{1,15}%?)?:(?P<stop>-?\d{1,15}%?)?\])?")
SPLIT_NAME = re.compile(r"[A-Za-z]\w*")
_PATH = re.compile(r"[/*?]|\.[A-Za-z]\w*$")
ALL_LINEAR = "all-linear"


def items_of(text: str) -> list[str]:
    items = (item.strip().strip("'\"") for item in text.strip("[] ").split(","))
    return [item for item in items if item]


def lower_items(text: str) -> list[str]:
    return items_of(text.lower())


def field_names(text: str) -> list[str]:
    """Normalize field names in the same way as a row's column names."""
    return [name.lower().replace(" ", "_") for name in items_of(text)]


def mapping(text: str) -> object:
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("must look like {input: question, output: answer}") from None


def template_variables(text: str) -> dict[str, Any]:
    """Parse a YAML or JSON mapping. Only JSON's booleans and numbers count: `off` stays text."""

    def value_of(node: yaml.Node, is_flag: bool) -> object:
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError("takes only text, numbers, true, false and lists of those")
        word = node.value.lower()
        is_literal = re.fullmatch(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?", word, re.ASCII)
        return json.loads(word) if is_literal and (is_flag or not node.style) else node.value

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        root = None
    if not isinstance(root, yaml.MappingNode) or not all(
        isinstance(key.value, str) and key.value.isidentifier() for key, _ in root.value
    ):
        raise ValueError("must look like {enable_thinking: false}, with a space after the colon")
    variables = {
        key.value: [value_of(item, is_flag=False) for item in node.value]
        if isinstance(node, yaml.SequenceNode)
        else value_of(node, is_flag=key.value == "enable_thinking")
        for key, node in root.value
    }
    if not isinstance(variables.get("enable_thinking", False), bool):
        raise ValueError("must set enable_thinking to true or false")
    return variables


def checked_split(text: str) -> str:
    if not SPLIT.fullmatch(text := text.replace(" ", "")):
        raise ValueError("must be a name or a part of one, such as train or train[:90%]")
    return text


def checked_held_out(text: str) -> str:
    if "://" in text:
        raise ValueError("must be a path within the dataset, not a URI; put the file there")
    is_amount = re.fullmatch(r"0?\.\d*[1-9]\d*|[1-9]\d{0,9}", text)
    if not (is_amount or SPLIT_NAME.fullmatch(text) or paths_in(text)):
        raise ValueError(
            "must be a share such as 0.05, a number of rows, a split such as test, or a file or "
            "glob such as eval/*.jsonl"
        )
    return text


def paths_in(text: str) -> list[str]:
    """Return the files, directories or globs that the text lists, if it lists nothing else."""
    items = items_of(text)
    return items if all(map(_PATH.search, items)) else []


def token_count(text: str) -> int:
    """Parse a token count such as 10B, 2e9 or 500_000."""
    try:
        return int(amount(text.upper().translate(str.maketrans("BK", "Gk", "_,"))))
    except ValueError:
        raise ValueError("must be a number of tokens, such as 500k, 20M or 10B") from None


def epoch_count(text: str) -> int | float:
    try:
        if 0 < (epochs := float(text)) < 2**31:
            return int(epochs) if epochs.is_integer() else epochs
    except ValueError:
        pass
    raise ValueError("must be a number above 0, such as 3 or 0.5")


def lora_targets(text: str) -> list[str]:
    names = [re.sub("(?i)^all.linear$", ALL_LINEAR, name) for name in items_of(text)]
    if "lm_head" in names:
        raise ValueError("lists the decoder's layers; set model.apply_lora_to_output for lm_head")
    if names != [ALL_LINEAR] and not (names and all(name.endswith("_proj") for name in names)):
        raise ValueError(f"must be {ALL_LINEAR}, or a list such as [q_proj,v_proj]")
    return names


def checked_pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression of Python ({error})") from None
    return text


def checked_json_object(text: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict):
            return text
    raise ValueError('must be a JSON object, such as {"type": "object", "required": ["name"]}')
