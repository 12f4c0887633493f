"""The output layer and the cross-entropy as one operation, on a few rows at a time.

Each chunk's gradient is taken at once, so its logits need be neither kept nor computed again.
"""

from typing import Any

import torch

from shunter.training.memory import rows_per_loss_chunk

Tensor = torch.Tensor


def fuse_loss(model: Any) -> None:
    """Given `answers`, the model then returns their summed loss.

    It is a part of `forward`, since only there does FSDP hold the output layer whole.
    """
    with_logits = model.forward
    scale = 1 / getattr(model.config, "logits_scaling", 1)  # Granite's

    def forward(*args: Any, answers: tuple[Tensor, Tensor] | None = None, **kwargs: Any) -> Any:
        if answers is None:
            return with_logits(*args, **kwargs)
        predictors, labels = answers
        hidden = model.model(*args, **kwargs).last_hidden_state[0, predictors] * scale
        rows = rows_per_loss_chunk(model.config.vocab_size, hidden.is_cuda)
        return chunked_cross_entropy(hidden, model.lm_head.weight, labels, rows)

    model.forward, model.has_fused_loss = forward, True


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, rows: int) -> Tensor:
    """Summed over the labels that are not negative."""
    if not torch.is_grad_enabled():  # a function's `needs_input_grad` takes no notice
        hidden, weight = hidden.detach(), weight.detach()
    loss: Tensor = _Loss.apply(hidden, weight, labels, rows)  # type: ignore[no-untyped-call]
    return loss


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, labels: Tensor, rows: int) -> Tensor:
        wants_hidden, wants_weight = context.needs_input_grad[:2]
        losses, of_hidden = [], []
        of_weight: Tensor | None = None  # in fp32, or bf16 would round once for each chunk
        chunks = -(-len(labels) // rows)
        for part, own in zip(hidden.chunk(chunks), labels[:, None].chunk(chunks), strict=True):
            counts, own = own >= 0, own.clamp(min=0)
            logs = (part @ weight.T).log_softmax(1, dtype=torch.float32)
            losses.append(-logs.gather(1, own) * counts)
            if wants_hidden or wants_weight:
                of_logits = logs.exp_().scatter_add_(1, own, -counts.float()).to(part.dtype)
                if wants_hidden:
                    of_hidden.append((of_logits @ weight).float() * counts)
                if wants_weight:
                    term = of_logits.T @ (part * counts)
                    of_weight = term.float() if of_weight is None else of_weight.add_(term)
                    del term
                del of_logits
            del logs  # before the next chunk's are made
        context.save_for_backward(torch.cat(of_hidden) if wants_hidden else None, of_weight)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each.mul_(gradient) for each in context.saved_tensors)
        return *scaled, None, None
