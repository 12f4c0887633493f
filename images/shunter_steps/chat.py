"""Implements `shunter chat`: generates text from a trained model or adapter.

Usage: python -m shunter_steps.chat DIRECTORY BASE SYSTEM MAX_TOKENS TEMPERATURE PLAIN
"""

import io
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, logging

from shunter.protocol.logs import escaped
from shunter_steps.core.step import StepError


class _Printer(TextStreamer):  # type: ignore[misc]
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(escaped(text), end="\n" if stream_end else "", flush=True)


class Chat:
    """A conversation with a model, or plain text completion if it has no chat template."""

    def __init__(self, directory: Path, base: str, system: str, *, plain: bool) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(directory)
        self.has_turns = bool(self._tokenizer.chat_template) and not plain
        if system and not self.has_turns:
            raise StepError("--system: this model continues a text, and has no turns; drop it")
        self._model = _load(directory, base)
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def answer(self, text: str, max_tokens: int, temperature: float) -> None:
        context = self._model.config.max_position_embeddings
        tokens = self._prompt(text, room=max(context - max_tokens, context // 2))
        if (length := tokens.shape[1]) >= context:
            raise StepError(f"the text has {length} tokens and the model holds {context}; cut it")
        if not self.has_turns:
            print(escaped(text), end="")
        output = self._model.generate(
            tokens.to(self._model.device),
            attention_mask=torch.ones_like(tokens, device=self._model.device),
            max_new_tokens=min(max_tokens, context - length),
            do_sample=temperature > 0,
            temperature=temperature or None,
            streamer=_Printer(self._tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
        answer = self._tokenizer.decode(output[0, length:], skip_special_tokens=True)
        self._turns += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

    def _prompt(self, text: str, room: int) -> Any:
        """Tokenize the prompt, dropping the oldest turns until it fits in `room` tokens."""
        if not self.has_turns:
            return self._tokenizer(text, return_tensors="pt")["input_ids"]
        while True:
            turns = [*self._system, *self._turns, {"role": "user", "content": text}]
            tokens = self._tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_tensors="pt"
            )["input_ids"]
            if tokens.shape[1] <= room or not self._turns:
                return tokens
            del self._turns[:2]


def _load(directory: Path, base: str) -> Any:
    on_gpus = torch.cuda.is_available()
    options = {"dtype": "auto", "device_map": "auto"} if on_gpus else {"dtype": torch.float32}
    if not (config := directory / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(directory, **options)
    from peft import PeftModel

    trained_on = json.loads(config.read_bytes())
    name, revision = base or trained_on["base_model_name_or_path"], trained_on.get("revision")
    try:
        model = AutoModelForCausalLM.from_pretrained(name, revision=revision, **options)
    except (OSError, ValueError):
        fix = "name its directory with --base, or try model/, which has the adapter merged in"
        raise StepError(f'the adapter\'s base model "{name}" cannot be loaded; {fix}') from None
    # A base model's config may lack the token that ends a turn.
    known, stop = model.generation_config.eos_token_id, AutoTokenizer.from_pretrained(directory)
    stops = [*(known if isinstance(known, list) else [known]), stop.eos_token_id]
    merged = directory.resolve().with_name("model") / "generation_config.json"
    stops += json.loads(merged.read_bytes()).get("eos_token_id", []) if merged.exists() else []
    model.generation_config.eos_token_id = [token for token in stops if token is not None]
    return PeftModel.from_pretrained(model, str(directory))


def _lines(has_turns: bool) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    import readline  # noqa: F401  (gives `input` line editing)

    print(f"{'Ask something' if has_turns else 'Start a text'}. Ctrl-D ends.")
    try:
        while True:
            yield input("> ")
    except EOFError:
        print()


def main(directory: str, base: str, system: str, tokens: str, temperature: str, plain: str) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may not be UTF-8
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        chat = Chat(Path(directory), base, system, plain=bool(plain))
        for line in filter(str.strip, _lines(chat.has_turns)):
            chat.answer(line, int(tokens), float(temperature))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        print(escaped(f"error: {' '.join(str(error).split())}"), file=sys.stderr)
        return 2 if isinstance(error, StepError | OSError | ValueError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
