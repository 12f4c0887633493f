"""The output layer and the loss in one, so that the logits of all tokens never exist at once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shunter.training.memory import rows_per_loss_chunk
from shunter_steps.models.compiler import Compiler, varying

Tensor = torch.Tensor
OnLogits = Callable[[Tensor], object]
"""A callback that gets the targets' logits in order, perhaps some rows at a time."""


def fuse_loss(model: Any, compiler: Compiler | None = None) -> None:
    """Make the model return the summed loss when it is called with `answers`.

    With a `temperature` too, it returns each target's log-probability. Both are computed inside
    `forward`, since only there has FSDP gathered the output layer.
    """
    with_logits = model.forward
    scale = 1 / getattr(model.config, "logits_scaling", 1)  # only Granite scales its logits
    cap = getattr(model.config, "final_logit_softcapping", None)

    def forward(
        *args: Any,
        answers: tuple[Tensor, Tensor] | None = None,
        temperature: float | None = None,
        on_logits: OnLogits | None = None,
        **kwargs: Any,
    ) -> Any:
        if answers is None:
            return with_logits(*args, **kwargs)
        predictors, labels = answers
        hidden = model.model(*args, **kwargs).last_hidden_state[0].index_select(0, predictors)
        rows = rows_per_loss_chunk(model.config.vocab_size, hidden.is_cuda)
        inputs = (hidden * (scale / (temperature or 1)), model.lm_head.weight, labels, rows)
        if temperature:
            return chunked_logprobs(*inputs, compiler, on_logits, cap and cap / temperature)
        return chunked_cross_entropy(*inputs, compiler, on_logits, cap)

    model.forward, model.has_fused_loss = forward, True


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    rows: int,
    compiler: Compiler | None = None,
    on_logits: OnLogits | None = None,
    cap: float | None = None,
) -> Tensor:
    """The summed cross-entropy over non-negative labels, computed for `rows` tokens at a time.

    Each chunk's gradient is taken at once, so its logits are neither kept nor recomputed. With a
    `cap`, they pass through a tanh of that height.
    """
    if not torch.is_grad_enabled():
        return -chunked_logprobs(hidden, weight, labels, rows, None, on_logits, cap).sum()
    loss: Tensor = _Loss.apply(hidden, weight, labels, rows, compiler, on_logits, cap)  # type: ignore[no-untyped-call]
    return loss


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    rows: int,
    compiler: Compiler | None = None,
    on_logits: OnLogits | None = None,
    cap: float | None = None,
) -> Tensor:
    """Each label's log-probability in fp32, or 0 for a negative label, `rows` tokens at a time."""
    if torch.is_grad_enabled():
        found: Tensor = _Logprobs.apply(hidden, weight, labels, rows, compiler, cap)  # type: ignore[no-untyped-call]
        return found
    parts = []
    for part, own in _chunks(rows, hidden, labels[:, None]):
        logits = _logits(part, weight, cap)
        if on_logits:
            on_logits(logits)
        parts.append(logits.log_softmax(1, dtype=torch.float32).gather(1, own.clamp(min=0)))
        del logits
    return torch.cat(parts)[:, 0] * (labels >= 0)


def _logits(hidden: Tensor, weight: Tensor, cap: float | None) -> Tensor:
    logits = hidden @ weight.T
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _chunks(rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    count = -(-len(tensors[0]) // rows)
    return zip(*(tensor.chunk(count) for tensor in tensors), strict=True)


def _softmax_in_place(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and its gradient, which overwrites the logits."""
    logs = logits.log_softmax(1, dtype=torch.float32)
    losses = -logs.gather(1, labels)
    return losses, logits.copy_(logs.exp_().scatter_add_(1, labels, -torch.ones_like(losses)))


def _fusable_softmax(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The same in a form for which the compiler writes no fp32 tensor."""
    total = logits.float().logsumexp(1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    gradient = (logits.float() - total).exp() - is_label.float()
    return total - logits.gather(1, labels).float(), gradient.to(logits.dtype)


def _softmax(
    logits: Tensor, labels: Tensor, compiler: Compiler | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    if cap:
        slopes = (logits / cap).square_().neg_().add_(1)
        losses, gradient = _softmax(logits, labels, compiler, None)
        return losses, gradient.mul_(slopes)
    if compiler and compiler.works and len(labels) > 1:  # one row would get a graph of its own
        with compiler.falling_back():
            return compiler.compiled(_fusable_softmax)(varying(logits), varying(labels))
    return _softmax_in_place(logits, labels)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        rows: int,
        compiler: Compiler | None,
        on_logits: OnLogits | None,
        cap: float | None,
    ) -> Tensor:
        wants_hidden, wants_weight = context.needs_input_grad[:2]
        losses, of_hidden = [], []
        of_weight: Tensor | None = None  # in fp32, or bf16 would round once for each chunk
        for part, own in _chunks(rows, hidden, labels[:, None]):
            counts, logits = own >= 0, _logits(part, weight, cap)
            if on_logits:
                on_logits(logits)
            loss, of_logits = _softmax(logits, own.clamp(min=0), compiler, cap)
            del logits
            losses.append(loss * counts)
            if wants_hidden:
                of_hidden.append((of_logits @ weight).float() * counts)
            if wants_weight:
                term = of_logits.T @ (part * counts)
                of_weight = term.float() if of_weight is None else of_weight.add_(term)
                del term
            del of_logits  # before the next chunk's are made
        context.save_for_backward(torch.cat(of_hidden) if wants_hidden else None, of_weight)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each.mul_(gradient) for each in context.saved_tensors)
        return *scaled, *[None] * 5


class _Logprobs(torch.autograd.Function):
    """A token's hidden state gets its gradient at once, and the backward pass only scales that.

    The output layer's gradient sums over the tokens, so for it the logits are computed again.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        rows: int,
        compiler: Compiler | None,
        cap: float | None,
    ) -> Tensor:
        losses, of_hidden = [], []
        for part, own in _chunks(rows, hidden, labels[:, None].clamp(min=0)):
            loss, of_logits = _softmax(_logits(part, weight, cap), own, compiler, cap)
            losses.append(loss)
            of_hidden.append(of_logits @ weight)
            del of_logits
        for_weight = (hidden, weight) if context.needs_input_grad[1] else ()
        context.save_for_backward(torch.cat(of_hidden), labels, *for_weight)
        context.rows, context.cap = rows, cap
        return -torch.cat(losses)[:, 0] * (labels >= 0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, labels, *for_weight = context.saved_tensors
        scales, of_weight = (-gradient * (labels >= 0))[:, None], None
        if for_weight:
            hidden, weight = for_weight
            of_weight = torch.zeros_like(weight, dtype=torch.float32)
            for part, own, scale in _chunks(
                context.rows, hidden, labels[:, None].clamp(min=0), scales
            ):
                of_logits = _softmax(_logits(part, weight, context.cap), own, None, context.cap)[1]
                of_weight += of_logits.T @ (part * scale).to(part.dtype)
                del of_logits
        return of_hidden * scales, of_weight, *[None] * 4
