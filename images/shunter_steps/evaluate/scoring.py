"""Scores a transformers model on tokenized examples: by its logits, and by what it generates."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from shunter_steps.core.step import ProgressLog
from shunter_steps.data.store import Example, answers_of, count_targets
from shunter_steps.rewards.matching import match_rates

_PROMPTS_AT_ONCE, _TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 16, 8192, 512


def likelihood(model: Any, examples: Sequence[Example]) -> dict[str, float]:
    """The loss and the token accuracy over all targets, as a run's report has them."""
    loss, hits = map(sum, zip(*_losses_and_hits(model, examples), strict=True))
    return {"loss": loss / (targets := count_targets(examples)), "token_accuracy": hits / targets}


def preferences(model: Any, sequences: Sequence[Example]) -> dict[str, float]:
    """The share of pairs whose chosen answer is likelier. A tie counts as half."""
    losses = torch.tensor([loss for loss, _ in _losses_and_hits(model, sequences)])
    wins = ((losses[1::2] - losses[::2]).sign() + 1) / 2
    return {"examples": len(wins), "preference_accuracy": wins.mean().item()}


@torch.inference_mode()
def _losses_and_hits(model: Any, examples: Sequence[Example]) -> Iterator[tuple[float, int]]:
    progress = ProgressLog(len(examples), "examples")
    for number, example in enumerate(examples, 1):
        tokens, loss, hits = torch.tensor(example.tokens.tolist(), device=model.device), 0.0, 0
        places = torch.tensor(example.is_target.nonzero()[0], device=model.device)
        logits = model(tokens[None], logits_to_keep=places - 1, use_cache=False).logits[0]
        parts = (each.split(_LOGITS_AT_ONCE) for each in (logits, tokens[places].to(logits.device)))
        for rows, labels in zip(*parts, strict=True):
            loss += functional.cross_entropy(rows.float(), labels, reduction="sum").item()
            hits += int((rows.argmax(1) == labels).sum())
        progress.report(number)
        yield loss, hits


def matches(
    model: Any, tokenizer: Any, examples: Sequence[Example], limit: int, stop_tokens: list[int]
) -> dict[str, float]:
    """Generate every answer after the data's own earlier turns, and compare it with the data's."""
    pairs = [pair for example in examples for pair in answers_of(example) if len(pair[0]) > 1]
    pairs.sort(key=lambda pair: -len(pair[0]))
    generated = _generate(model, [prompt for prompt, _ in pairs], limit, stop_tokens)
    texts = [
        (
            tokenizer.decode(expected, skip_special_tokens=True),
            tokenizer.decode(answer, skip_special_tokens=True),
        )
        for (_, expected), answer in zip(pairs, generated, strict=True)
    ]
    return {"answers": len(texts), **match_rates(texts)}


def _generate(
    model: Any, longest_first: Sequence[list[int]], limit: int, stop_tokens: list[int]
) -> Iterator[list[int]]:
    known = model.generation_config.eos_token_id
    stops = [*stop_tokens, *(known if isinstance(known, list) else filter(None, [known]))]
    # A model's own config may sample, or penalize repetition.
    model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
    done, progress = 0, ProgressLog(len(longest_first), "answers")
    while done < len(longest_first):
        count = min(_PROMPTS_AT_ONCE, max(1, _TOKENS_AT_ONCE // len(longest_first[done])))
        prompts = [torch.tensor(prompt) for prompt in longest_first[done : done + count]]
        tokens, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
            for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        output = model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=limit)
        for answer in output[:, tokens.shape[1] :].tolist():
            yield answer[: next((n + 1 for n, t in enumerate(answer) if t in stops), None)]
        progress.report(done := done + len(prompts))
