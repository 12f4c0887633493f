"""Renders a conversation with the model's chat template, and finds the answers in the text.

Each answer is trained on after exactly the prompt that it would have at inference. Answers share
an example if one text contains all their prompts. Otherwise the row is split. A row is rejected
if the template would omit part of it.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from typing import Any

from jinja2 import Template, TemplateError

from shunter_steps.core.step import StepError
from shunter_steps.data.messages import REASONING_KEYS, Conversation, Message, ToolCall

# The date that templates get as today's, so that tokens do not change from day to day.
# Llama 3.1's template prints this date, and 3.2's uses it as a default.
TEMPLATE_DATE = date(2024, 7, 26)
THINK_START, _THINK_END = "<think>", "</think>"
_RESULT_START, _RESULT_END = "<tool_response>", "</tool_response>"
_MARKER = "@@shunter@@"
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "strftime_now")
_MAX_CACHED_SHAPES = 2000
_HEADER_CHARACTERS = 8  # how many final characters two prompts must share
_PROMPT_MISMATCH = (
    "cannot be trained on: the model's chat template starts an answer differently from its "
    "generation prompt; set tokenizer.chat_template to a corrected copy"
)

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered:
    """The text of one example."""

    text: str
    answers: list[Span] | None
    """Their character spans. Empty for a bare prompt. None for plain text, trained on whole."""
    masked: list[Span] | None = None
    """With dataset.train_on_input, the spans that are still excluded from the loss."""
    features: tuple[str, ...] = ()
    """What it has besides plain turns, for the report: tools, calls, reasoning, masked."""
    is_plain: bool = False
    """True if no template wrote it, so that it still needs its BOS token and, if answered, EOS."""
    fields: bytes = b""
    """Stored with its tokens, as `Example.fields`."""


class _Unrenderable(Exception):
    """The template cannot render the conversation. The caller prefixes the row's place."""


class ChatTemplate:
    """A tokenizer's chat template, probed to learn how it writes a turn."""

    def __init__(self, tokenizer: Any, today: date = TEMPLATE_DATE) -> None:
        self._tokenizer, self._today = tokenizer, today
        self._tokens = dict(tokenizer.special_tokens_map)
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._problems: dict[object, str] = {}
        source = tokenizer.get_chat_template()
        self.prints_date = "strftime_now" in source
        self._knows_think_tags = "think>" in source
        self._inlines_reasoning = False
        self._wraps_results = _RESULT_START in source

        question = Message("user", "a")
        prompt = self._probe(question, prompt=True)
        self.sample = self._probe(question, Message("assistant", _MARKER))
        head, _, self.closing = self.sample.partition(_MARKER)
        # Such as Qwen3's empty <think> block, which only the last answer gets.
        self._opening = head.removeprefix(prompt) if head.startswith(prompt) else ""
        reasoned = self._probe(question, Message("assistant", "b", _MARKER), enable_thinking=True)
        self._reads_reasoning = _MARKER in reasoned
        self._inlines_reasoning = not self._reads_reasoning
        special = [token.content for token in tokenizer.added_tokens_decoder.values()]
        closers = (token for token in special if self.closing.lstrip().startswith(token))
        self._ends = [end for end in (self._eos, max(closers, key=len, default="")) if end.strip()]
        header = self._probe(Message("user", _MARKER), prompt=True).partition(_MARKER)[2].strip()
        self._answer_header = header if any(token in header for token in special) else ""

    def render(
        self, conversation: Conversation, place: str, train_on_input: bool = False
    ) -> Iterator[Rendered]:
        """Yield the conversation's examples, which together train on each answer once."""
        try:
            yield from self._examples(self._checked(self._adapted(conversation)), train_on_input)
        except _Unrenderable as problem:
            raise StepError(f"{place} {problem}") from None

    def is_formatted(self, prompt: str) -> bool:
        """True for a text that ends as this template's prompts do."""
        return bool(self._answer_header) and prompt.rstrip().endswith(self._answer_header)

    def _examples(self, conversation: Conversation, train_on_input: bool) -> Iterator[Rendered]:
        text, spans = "", list[Span]()
        targets = [n for n, message in enumerate(conversation.messages) if message.is_target]
        shared: list[int] = []
        for index in targets:
            prompt, longer = self._prompt_and_text(conversation, index)
            if spans and (span := self._span_in(longer, text, spans[-1][0])):
                spans[-1] = span
            elif spans:
                yield Rendered(text, spans, None, _features(conversation, shared))
                spans, shared = [], []
            text = longer
            spans.append((len(prompt), len(text)))
            shared.append(index)
        masked = None
        if train_on_input:  # only in the last example, which contains every prompt
            answers = (n for n, m in enumerate(conversation.messages) if m.role == "assistant")
            masked = [self._context_span(conversation, n, text) for n in answers if n not in shared]
        yield Rendered(text, spans, masked, _features(conversation, shared))

    def _prompt_and_text(self, conversation: Conversation, index: int) -> tuple[str, str]:
        """Return an answer's inference prompt, and that prompt followed by the answer."""
        before, answer = conversation.messages[:index], conversation.messages[index]
        prompt = self._text(conversation, before, prompt=True)
        text = self._text(conversation, [*before, answer])
        if text.startswith(prompt) and not _missing_part(answer, text[len(prompt) :]):
            return prompt, text
        return prompt, prompt + self._written_after(prompt, conversation, answer)

    def _written_after(self, prompt: str, conversation: Conversation, answer: Message) -> str:
        """Return an answer's text when the rendered conversation does not start with the prompt.

        The template may rewrite earlier turns, so this renders the answer after a single question.
        It may also drop the answer's reasoning, or write <think> only in the prompt.
        """
        question = Message("user", _MARKER)

        def after_question(*messages: Message) -> str:
            text = self._text(conversation, [question, *messages], prompt=not messages)
            return text.partition(_MARKER)[2]

        lead, whole = after_question(), after_question(answer)
        if not prompt.endswith(lead[-_HEADER_CHARACTERS:]):
            raise _Unrenderable(_PROMPT_MISMATCH)
        if whole.startswith(lead) and not _missing_part(answer, whole[len(lead) :]):
            return whole[len(lead) :]
        answer = _with_reasoning_split(answer) if self._knows_think_tags else answer
        head = after_question(Message("assistant", _MARKER)).partition(_MARKER)[0]
        bare = after_question(replace(answer, reasoning=""))
        lead, header = ("".join(text.split()) for text in (lead, head))
        header = header.removesuffix(_THINK_END).removesuffix(THINK_START)
        if not (bare.startswith(head) and lead.startswith(header)):
            missing = _missing_part(answer, whole)
            raise _omitted(missing) if missing else _Unrenderable(_PROMPT_MISMATCH)
        written, thought = bare[len(head) :], f"{answer.reasoning}\n{_THINK_END}\n\n"
        if lead.endswith(THINK_START):
            written = thought + written
        elif answer.reasoning and self._knows_think_tags and lead == header:
            written = f"{THINK_START}\n{thought}{written}"
        if missing := _missing_part(answer, written):
            raise _omitted(missing)
        return written

    def _span_in(self, text: str, earlier: str, start: int) -> Span | None:
        """Find the last answer of `earlier` in `text`. None if it or its prompt has changed."""
        if not text.startswith(earlier[:start]):
            return None
        forms = [earlier[start:], earlier[start:].removeprefix(self._opening)]
        if self.closing.removesuffix(self._eos).strip():  # Phi-3 ends only the last with EOS
            forms += [form.removesuffix(self._eos) for form in forms]
        return next(((start, start + len(f)) for f in forms if text.startswith(f, start)), None)

    def _context_span(self, conversation: Conversation, index: int, text: str) -> Span:
        """Find an untrained answer in `text`, by rendering it with markers and comparing."""
        messages = list(conversation.messages)
        messages[index] = _marked(messages[index], index)[0]
        marked = replace(conversation, messages=messages)
        _, other = self._prompt_and_text(marked, len(messages) - 1)
        start = _common_length(text, other)
        end = len(text) - _common_length(text[start:][::-1], other[start:][::-1])
        return start, end + _common_length(text[end:], self.closing)

    def _adapted(self, conversation: Conversation) -> Conversation:
        """Convert the conversation to what this template expects, up to its last trained answer."""
        messages = list(conversation.messages)
        while not messages[-1].is_target:
            messages.pop()
        variables = conversation.variables
        for index, message in enumerate(messages):
            if message.role == "assistant":
                messages[index] = message = self._adapted_answer(message)
                if message.reasoning:  # such a row is served with thinking on
                    variables = {"enable_thinking": True} | variables
            elif message.role == "tool" and self._wraps_results:
                messages[index] = _without_result_tags(message)
            elif self.is_formatted(message.content):
                raise _Unrenderable(
                    "has a question that is already formatted with the chat template; remove the "
                    'formatting, or join it with its answer in one column "text"'
                )
            elif index < 2 and self._bos and message.content.startswith(self._bos):
                messages[index] = replace(message, content=message.content[len(self._bos) :])
        return Conversation(messages, conversation.tools, variables)

    def _adapted_answer(self, answer: Message) -> Message:
        for end in self._ends:  # the template adds its own
            if (content := answer.content.rstrip()).endswith(end):
                answer = replace(answer, content=content.removesuffix(end))
        return _with_reasoning_split(answer) if self._reads_reasoning else answer

    def _checked(self, conversation: Conversation) -> Conversation:
        """Raise if the template would omit part of the conversation."""
        problem = self._problem(conversation)
        first, second, *rest = conversation.messages
        if problem and (first.role, second.role) == ("system", "user"):
            # Gemma's template rejects a system message, and Mistral's drops it after an answer.
            joined = replace(second, content=f"{first.content}\n\n{second.content}")
            conversation = replace(conversation, messages=[joined, *rest])
            problem = self._problem(conversation)
        if problem:
            raise _Unrenderable(problem)
        return conversation

    def _problem(self, conversation: Conversation) -> str:
        """Return why the conversation cannot be rendered, or "". Cached by its structure."""
        shape = (
            *map(_structure, conversation.messages),
            bool(conversation.tools),
            json.dumps(conversation.variables) if conversation.variables else "",
        )
        if shape not in self._problems:
            if len(self._problems) > _MAX_CACHED_SHAPES:
                self._problems.clear()
            try:
                self._check_nothing_omitted(conversation)
                self._problems[shape] = ""
            except _Unrenderable as problem:
                self._problems[shape] = str(problem)
        return self._problems[shape]

    def _check_nothing_omitted(self, conversation: Conversation) -> None:
        """Render the conversation with a marker for each text, and raise if one is missing."""
        source = self._tokenizer.get_chat_template(tools=conversation.tools or None)
        for name in conversation.variables.keys() - {"enable_thinking"}:
            if name in RESERVED_VARIABLES or not re.search(rf"\b{re.escape(name)}\b", source):
                raise _omitted(f'"{name[:40]}"', "chat_template_kwargs")
        marked = [_marked(message, n) for n, message in enumerate(conversation.messages)]
        schema = {"type": "object", "properties": {}}
        function = {"name": _MARKER, "description": "a", "parameters": schema}
        tools = [{"type": "function", "function": function}] if conversation.tools else []
        probe = Conversation([message for message, _ in marked], tools, conversation.variables)
        for index in (n for n, message in enumerate(probe.messages) if message.is_target):
            shown = set(re.findall("@@[a-z0-9]+@@", self._prompt_and_text(probe, index)[1]))
            if tools and _MARKER not in shown:
                raise _omitted('the definitions in "tools"', "tools")
            for number, (message, markers) in enumerate(marked[: index + 1]):
                for marker, (what, key) in markers.items():
                    # At inference, templates may omit earlier reasoning and the text of a call.
                    is_optional = key == "reasoning" or (key == "content" and message.calls)
                    if marker not in shown and (number == index or not is_optional):
                        raise _omitted(what, key)

    def _probe(self, *messages: Message, prompt: bool = False, **variables: Any) -> str:
        try:
            return self._text(Conversation([], [], variables), messages, prompt=prompt)
        except _Unrenderable:
            return ""  # a row that fails the same way reports the error

    def _text(
        self, conversation: Conversation, messages: Sequence[Message], *, prompt: bool = False
    ) -> str:
        # `apply_chat_template` renders the same, but cannot override `strftime_now`.
        tools, turns = conversation.tools or None, list(map(_as_dict, messages))
        if (reasoning := messages[-1].reasoning) and self._inlines_reasoning and not prompt:
            thought = f"{THINK_START}\n{reasoning}\n{_THINK_END}\n\n"
            turns[-1]["content"] = thought + turns[-1]["content"]
        try:
            template = compiled(self._tokenizer.get_chat_template(tools=tools))
            return str(
                template.render(
                    self._tokens | {"documents": None} | conversation.variables,
                    messages=turns,
                    tools=tools,
                    add_generation_prompt=prompt,
                    strftime_now=self._today.strftime,
                )
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise _Unrenderable(f"is rejected by the model's chat template: {error}") from None


@cache
def compiled(source: str) -> Template:
    """Compile a chat template in transformers' sandbox, with its filters and tags."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template: Template = _compile_jinja_template(source)
    return template


def _as_dict(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        fields["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
    if message.name:
        fields["name"] = message.name
    if message.call_id:
        fields["tool_call_id"] = message.call_id
    return fields


def _features(conversation: Conversation, answers: list[int]) -> tuple[str, ...]:
    """Name the features of the example that trains on the messages at `answers`."""
    trained = [conversation.messages[index] for index in answers]
    before = conversation.messages[: answers[-1]]
    found = {
        "tools": conversation.tools,
        "calls": any(message.calls for message in trained),
        "reasoning": any(m.reasoning or _THINK_END in m.content for m in trained),
        "masked": any(m.trained is False and m.role == "assistant" for m in before),
    }
    return tuple(filter(found.get, found))


def _structure(m: Message) -> tuple[object, ...]:
    return m.role, m.is_target, not m.content.strip(), not m.reasoning, not m.name, len(m.calls)


def _marked(message: Message, number: int) -> tuple[Message, dict[str, tuple[str, str]]]:
    """Replace each text in the message with a marker. Also return what each marker stands for."""
    markers: dict[str, tuple[str, str]] = {}

    def mark(text: str, what: str, key: str) -> str:
        if not text.strip():
            return text
        markers[marker := f"@@m{number}p{len(markers)}@@"] = (what, key)
        return marker

    whose = "a tool's result" if message.role == "tool" else f'a message of "{message.role}"'
    content = mark(message.content, "text beside a call" if message.calls else whose, "content")
    calls = tuple(
        ToolCall(
            mark("a", what := 'a second call in "tool_calls"' if n else '"tool_calls"', "calls"),
            {"a": mark("a", f"the arguments of {what}", "calls")},
            call.id,
        )
        for n, call in enumerate(message.calls)
    )
    reasoning = mark(message.reasoning, "the reasoning", "reasoning")
    name = message.name if message.role == "tool" else mark(message.name, 'a "name"', "name")
    return replace(message, content=content, reasoning=reasoning, calls=calls, name=name), markers


def _omitted(what: str, key: str = "") -> _Unrenderable:
    fix = "remove it, or set tokenizer.chat_template to a template that supports it"
    if key in ("tools", "name", "chat_template_kwargs"):
        fix += f", or set dataset.ignore_fields={key}"
    return _Unrenderable(f"cannot be rendered: the chat template omits {what}; {fix}")


def _with_reasoning_split(answer: Message) -> Message:
    """Move a leading <think> block to `reasoning`. Its opening tag may be missing."""
    thought, closed, content = answer.content.partition(_THINK_END)
    thought = thought.lstrip().removeprefix(THINK_START)
    if answer.reasoning or not closed or THINK_START in thought:
        return answer
    reasoning = thought.strip("\n") if thought.strip() else ""
    return replace(answer, content=content.lstrip("\n"), reasoning=reasoning)


def _without_result_tags(result: Message) -> Message:
    """Remove the tags around a tool's result, which data in Hermes' format already has."""
    text = result.content.strip()
    if not (text.startswith(_RESULT_START) and text.endswith(_RESULT_END)):
        return result
    return replace(result, content=text[len(_RESULT_START) : -len(_RESULT_END)].strip("\n"))


def _missing_part(answer: Message, written: str) -> str:
    """Name the part of an answer that is not in `written`, ignoring white space, if any."""
    text = "text beside a call" if answer.calls else "the text of an answer"
    for what, part in (("the reasoning of an answer", answer.reasoning), (text, answer.content)):
        if part not in written and "".join(part.split()) not in "".join(written.split()):
            return what
    return ""


def _common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  (compares strings, not paths)
