"""Loads the tokenizer, tokenizes rendered texts, and marks the tokens that belong to answers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shunter_steps.core.step import StepError, log
from shunter_steps.data.chat_template import THINK_START, ChatTemplate, Rendered, Span
from shunter_steps.data.custom_template import CustomTemplate
from shunter_steps.data.store import Example

T = TypeVar("T")
_CHARACTERS_PER_ROW = 100  # counted for each row, so that a batch of empty rows ends too
# Part of each cache key. Raise it whenever the same data would give other tokens or targets.
RULES_VERSION = 3
# For models without a chat template. It is exported too, so that inference matches training.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def load_plain_tokenizer(model: Path) -> Any:
    """Load the model's tokenizer as it is, with truncation and padding turned off."""
    from transformers import AutoTokenizer  # takes seconds, and cached tokens do not need it

    if not any(model.glob("tokenizer*")) and not (model / "vocab.json").exists():
        raise StepError("the model has no tokenizer files; save the tokenizer beside the weights")
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise StepError(f"the model's tokenizer cannot be loaded: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StepError("the model has no tokenizer.json; save its tokenizer with transformers")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


class TextFrame:
    """The BOS and EOS tokens around a plain text. Neither is added if the text has it."""

    def __init__(self, tokenizer: Any, end: int | None = None) -> None:
        first = tokenizer.backend_tokenizer.encode("a").ids[:1]
        end = tokenizer.eos_token_id if end is None else end
        self._start = [token for token in first if token == tokenizer.bos_token_id]
        self.end = [] if end is None else [end]
        self._start_text, self._end_text = (
            "".join(tokenizer.convert_ids_to_tokens(ids)) for ids in (self._start, self.end)
        )

    def before(self, text: str) -> list[int]:
        return [] if text.lstrip().startswith(self._start_text) else self._start

    def after(self, text: str) -> list[int]:
        return [] if text.rstrip().endswith(self._end_text) else self.end


def load_tokenizer(model: Path, custom: CustomTemplate | None = None) -> Any:
    """Load the model's tokenizer, with the job's chat template, its own, or else a default one."""
    tokenizer = load_plain_tokenizer(model)
    if not tokenizer.chat_template and not (custom and custom.texts):
        log.warning("The model has no chat template. Using ### User: and ### Assistant: headings")
        tokenizer.chat_template = _PLAIN_TEMPLATE
    if custom:
        custom.apply_to(tokenizer)
    return tokenizer


@dataclass(frozen=True)
class Tokenized:
    """The tokens of one rendered text, before truncation."""

    tokens: NDArray[np.uint32]
    is_answer: NDArray[np.bool_]
    is_target: NDArray[np.bool_]
    """Equal to `is_answer`, unless dataset.train_on_input is set."""
    is_prompt: bool
    """True if the text was given without an answer."""
    features: tuple[str, ...]
    fields: bytes


def tokenize(tokenizer: Any, batch: Sequence[Rendered]) -> Iterator[Tokenized]:
    """Tokenize a batch with the Rust backend, which is parallel and keeps the offsets in Rust."""
    core, frame = tokenizer.backend_tokenizer, TextFrame(tokenizer)
    encodings = core.encode_batch([row.text for row in batch], add_special_tokens=False)
    for row, encoding in zip(batch, encodings, strict=True):
        if row.answers is None:
            ids = [*frame.before(row.text), *encoding.ids, *frame.after(row.text)]
            is_answer = is_target = np.ones(len(ids), np.bool_)
        else:
            encoding = _split_after_think_tag(core, row, encoding)
            ids, is_answer = encoding.ids, _mask(encoding, row.answers)
            is_target = is_answer if row.masked is None else ~_mask(encoding, row.masked)
            if row.is_plain:
                before, after = frame.before(row.text), frame.after(row.text) if row.answers else []
                ids, sizes = [*before, *ids, *after], (len(before), len(after))
                is_answer = is_target = np.pad(is_answer, sizes, constant_values=(False, True))
        is_answer[:1] = is_target[:1] = False
        tokens = np.array(ids, np.uint32)
        yield Tokenized(tokens, is_answer, is_target, row.answers == [], row.features, row.fields)


def stop_tokens(tokenizer: Any) -> list[int]:
    """Return the special token with which the chat template ends an answer, and the EOS token."""
    closers = tokenizer.encode(ChatTemplate(tokenizer).closing, add_special_tokens=False)
    special = [token for token in closers if token in tokenizer.added_tokens_decoder]
    return [token for token in (*special[:1], tokenizer.eos_token_id) if token is not None]


def marked_text(tokenizer: Any, example: Example) -> str:
    """Decode an example, with the trained parts between « and »."""
    parts = []
    for trained, run in groupby(zip(example.is_target, example.tokens, strict=True), itemgetter(0)):
        tokens = [int(token) for _, token in run]
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        parts.append(f"«{text}»" if trained else text)
    return "".join(parts)


def _mask(encoding: Any, spans: list[Span]) -> NDArray[np.bool_]:
    tokens, mask = range(len(encoding)), np.zeros(len(encoding), np.bool_)
    for start, end in spans:
        first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
        last = bisect_left(tokens, end, key=lambda token: encoding.token_to_chars(token)[0])
        mask[first:last] = True
    return mask


def _split_after_think_tag(core: Any, row: Rendered, encoding: Any) -> Any:
    """Keep a prompt's last newline from merging with the first newline of empty reasoning.

    At inference the prompt ends in a single-newline token, so the example must have it too.
    """
    cuts = [
        start
        for start, _ in row.answers or []
        if row.text.endswith(f"{THINK_START}\n\n", 0, start + 1)
        and encoding.char_to_token(start - 1) == encoding.char_to_token(start)
    ]
    if not cuts:
        return encoding
    parts = [row.text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    return encoding.merge(core.encode_batch(parts, add_special_tokens=False), growing_offsets=True)


def text_batches(rows: Iterable[T], text_of: Callable[[T], str], size: int) -> Iterator[list[T]]:
    """Group the rows into batches of about `size` characters."""
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        if (characters := characters + len(text_of(row)) + _CHARACTERS_PER_ROW) > size:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
