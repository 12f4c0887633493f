"""Applies the model's chat template, and marks the tokens of the answers."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoTokenizer

from shunter_steps.prepare.conversations import Conversation
from shunter_steps.step import StepError, log
from shunter_steps.token_store import Example

# For base models. It is saved with the result, so the model is asked the way it was taught.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def load_tokenizer(model: Path) -> Any:
    if not any(model.glob("tokenizer*")) and not (model / "vocab.json").exists():
        raise StepError("the model has no tokenizer files; save the tokenizer beside the weights")
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise StepError(f"the model's tokenizer does not load: {error}") from None
    if not tokenizer.chat_template:
        log.warning("The model has no chat template. Using ### User: and ### Assistant: headings")
        tokenizer.chat_template = _PLAIN_TEMPLATE
    return tokenizer


def tokenize(tokenizer: Any, conversation: Conversation, place: str) -> Example:
    try:
        text = _render(tokenizer, conversation)
        spans = [
            _answer_span(tokenizer, conversation[: index + 1], text, place)
            for index, message in enumerate(conversation)
            if message["role"] == "assistant"
        ]
    except TemplateError as error:
        raise StepError(f"{place} is refused by the model's chat template: {error}") from None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"]).T
    is_target = np.zeros(len(starts), np.bool_)
    for start, end in spans:
        is_target[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
    is_target[0] = False
    return Example(np.array(encoded["input_ids"], np.uint32), is_target)


def _render(tokenizer: Any, conversation: Conversation, *, prompt: bool = False) -> str:
    text: str = tokenizer.apply_chat_template(
        conversation, tokenize=False, add_generation_prompt=prompt
    )
    return text


def _answer_span(tokenizer: Any, turns: Conversation, text: str, place: str) -> tuple[int, int]:
    """Where the last of `turns` stands in `text`: all that the model writes after its prompt."""
    prompt = _render(tokenizer, turns[:-1], prompt=True)
    answered = _render(tokenizer, turns)
    if text.startswith(answered) and answered.startswith(prompt):
        return len(prompt), len(answered)
    # Some templates write a turn differently once another follows: Qwen3's drops its thinking.
    # The prompt may also open a thought that the answer lacks.
    start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
    answer = turns[-1]["content"].rpartition("</think>")[2].strip()
    found = text.find(answer, start)
    closing = answered[answered.rfind(answer) + len(answer) :]
    if found < 0 or not text.startswith(closing, found + len(answer)):
        raise StepError(f"{place}: the model's chat template rewrites an answer; use one per row")
    return start, found + len(answer) + len(closing)
