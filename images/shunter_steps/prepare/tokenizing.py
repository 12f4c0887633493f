"""Applies the model's chat template, and marks the tokens of the answers."""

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
_MARKER = "\ue000marker\ue000"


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
        conversation, text = _whole_text(tokenizer, conversation, place)
        spans = [
            _answer_span(tokenizer, conversation, index, text, place)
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


def _whole_text(tokenizer: Any, conversation: Conversation, place: str) -> tuple[Conversation, str]:
    """Renders the conversation, and sees to it that the template loses nothing of it."""
    first, second, *rest = conversation
    if (first["role"], second["role"]) == ("system", "user"):
        # Gemma's template refuses a system message, and Mistral's drops it after an answer.
        try:
            kept = _MARKER in _render(tokenizer, _marked(conversation, 0))
        except TemplateError:
            kept = False
        if not kept:
            joined = f"{first['content']}\n\n{second['content']}"
            conversation = [{"role": "user", "content": joined}, *rest]
    text = _render(tokenizer, conversation)
    if "".join(conversation[-1]["content"].split()) not in "".join(text.split()):
        raise StepError(
            f"{place}: the model's chat template drops part of the answer, such as its reasoning; "
            "remove that part, or give the model a chat_template.jinja that keeps it"
        )
    return conversation, text


def _marked(conversation: Conversation, index: int) -> Conversation:
    return [m | {"content": _MARKER} if n == index else m for n, m in enumerate(conversation)]


def _answer_span(
    tokenizer: Any, conversation: Conversation, index: int, text: str, place: str
) -> tuple[int, int]:
    """Where an answer stands in `text`: all that the model writes after its prompt."""
    prompt = _render(tokenizer, conversation[:index], prompt=True)
    answered = _render(tokenizer, conversation[: index + 1])
    if text.startswith(answered) and answered.startswith(prompt):
        return len(prompt), len(answered)
    # Some templates write a turn differently once another follows: Qwen3's drops its thinking and
    # Phi-3's the end of text. So see where a marker lands in the answer's place.
    marked = _marked(conversation, index)
    before, _, after = _render(tokenizer, marked).partition(_MARKER)
    closing = _render(tokenizer, marked[: index + 1]).partition(_MARKER)[2]
    if not after.startswith(closing):
        closing = closing.removesuffix(tokenizer.eos_token or "")
    opening = prompt if text.startswith(prompt) else before
    if not (text.startswith(opening) and text.endswith(after) and after.startswith(closing)):
        raise StepError(f"{place}: the model's chat template rewrites an answer; use one per row")
    return len(opening), len(text) - len(after) + len(closing)
