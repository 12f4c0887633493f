"""Fused, memory-saving and fp8 replacements for parts of a transformers model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.nn import functional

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
            return chunked_logprobs(*inputs, compiler, on_logits)
        return chunked_cross_entropy(*inputs, compiler, on_logits)

    model.forward, model.has_fused_loss = forward, True


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    rows: int,
    compiler: Compiler | None = None,
    on_logits: OnLogits | None = None,
) -> Tensor:
    """The summed cross-entropy over non-negative labels, computed for `rows` tokens at a time.

    Each chunk's gradient is taken at once, so its logits are neither kept nor recomputed.
    """
    if not torch.is_grad_enabled():
        return -chunked_logprobs(hidden, weight, labels, rows, None, on_logits).sum()
    loss: Tensor = _Loss.apply(hidden, weight, labels, rows, compiler, on_logits)  # type: ignore[no-untyped-call]
    return loss


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    rows: int,
    compiler: Compiler | None = None,
    on_logits: OnLogits | None = None,
) -> Tensor:
    """Each label's log-probability in fp32, or 0 for a negative label, `rows` tokens at a time."""
    if torch.is_grad_enabled():
        found: Tensor = _Logprobs.apply(hidden, weight, labels, rows, compiler)  # type: ignore[no-untyped-call]
        return found
    parts = []
    for part, own in _chunks(rows, hidden, labels[:, None]):
        logits = part @ weight.T
        if on_logits:
            on_logits(logits)
        parts.append(logits.log_softmax(1, dtype=torch.float32).gather(1, own.clamp(min=0)))
        del logits
    return torch.cat(parts)[:, 0] * (labels >= 0)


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


def _softmax(logits: Tensor, labels: Tensor, compiler: Compiler | None) -> tuple[Tensor, Tensor]:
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
    ) -> Tensor:
        wants_hidden, wants_weight = context.needs_input_grad[:2]
        losses, of_hidden = [], []
        of_weight: Tensor | None = None  # in fp32, or bf16 would round once for each chunk
        for part, own in _chunks(rows, hidden, labels[:, None]):
            counts, logits = own >= 0, part @ weight.T
            if on_logits:
                on_logits(logits)
            loss, of_logits = _softmax(logits, own.clamp(min=0), compiler)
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
        return *scaled, None, None, None, None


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
    ) -> Tensor:
        losses, of_hidden = [], []
        for part, own in _chunks(rows, hidden, labels[:, None].clamp(min=0)):
            loss, of_logits = _softmax(part @ weight.T, own, compiler)
            losses.append(loss)
            of_hidden.append(of_logits @ weight)
            del of_logits
        for_weight = (hidden, weight) if context.needs_input_grad[1] else ()
        context.save_for_backward(torch.cat(of_hidden), labels, *for_weight)
        context.rows = rows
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
                of_logits = _softmax_in_place(part @ weight.T, own)[1]
                of_weight += of_logits.T @ (part * scale).to(part.dtype)
                del of_logits
        return of_hidden * scales, of_weight, None, None, None


def fuse_norms(model: Any) -> None:
    """Use PyTorch's RMSNorm, which on a GPU is one kernel and saves no fp32 copy of its input."""
    for module in model.modules():
        # Gemma's, which adds 1 to its scale, has `eps`.
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            _override(module, forward=_normalize)


def _normalize(norm: Any, hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def cast_on_use(model: Any, dtype: torch.dtype) -> None:
    """Compute in `dtype` with fp32 weights, as FSDP's mixed precision does, but without FSDP."""
    for module in model.modules():
        if names := [n for n, p in module.named_parameters(recurse=False) if p.requires_grad]:
            _override(module, **{name: _cast(name, dtype) for name in names})


@contextmanager
def holding_casts(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Cast the trained weights once for many passes without gradients, and not in each."""
    slots = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad and parameter.dtype != dtype
    ]
    try:
        casts = {parameter: parameter.detach().to(dtype) for *_, parameter in slots}
        for parameters, name, parameter in slots:
            parameters[name] = casts[parameter]
        yield
    finally:
        for parameters, name, parameter in slots:
            parameters[name] = parameter


@cache
def _cast(name: str, dtype: torch.dtype) -> property:
    return property(lambda module: module._parameters[name].to(dtype))


def _override(module: torch.nn.Module, **members: Any) -> None:
    """Replace members by a shared subclass. Set on the instance, they would cost a graph each."""
    kind: type = type(module)
    module.__class__ = _subclass(kind, **members)


@cache
def _subclass(kind: type, **members: Any) -> type:
    return type(kind.__name__, (kind,), members)


def use_lean_gating(model: Any) -> None:
    """Recompute SwiGLU's activation in the backward pass, which saves a quarter of its memory."""
    if getattr(model.config, "hidden_act", None) != "silu":
        return
    for module in model.modules():
        if hasattr(module, "gate_proj"):
            _override(module, forward=_feed_forward)


def _feed_forward(layers: Any, inputs: Tensor) -> Any:
    gate, up = layers.gate_proj(inputs), layers.up_proj(inputs)
    if torch.compiler.is_compiling():  # it recomputes by itself, and caches no graph with `_Gated`
        return layers.down_proj(functional.silu(gate) * up)
    return layers.down_proj(_Gated.apply(gate, up))  # type: ignore[no-untyped-call]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        of_gate = torch.ops.aten.silu_backward(gradient * up, gate)
        return of_gate, functional.silu(gate).mul_(gradient)


_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16


def use_fp8(model: Any) -> None:
    """Run the decoder layers' matmuls in fp8, with one scale per operand. Weights are unchanged."""
    for module in model.model.layers.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Fp8Linear


class _Fp8Linear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % _MULTIPLE))
        output = _Fp8Matmul.apply(padded, self.weight)  # type: ignore[no-untyped-call]
        outputs: torch.Tensor = output[: len(rows)].unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return _times_transposed(inputs, _VALUES, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, weight = context.saved_tensors
        return (
            _times_transposed(gradient, _GRADIENTS, weight.T),
            _times_transposed(gradient.T, _GRADIENTS, inputs.T),
        )


def _times_transposed(left: torch.Tensor, kind: torch.dtype, right: torch.Tensor) -> torch.Tensor:
    """Compute `left @ right.T`. The kernel needs a row-major and a column-major operand."""
    left_fp8, left_scale = _scaled(left, kind)
    right_fp8, right_scale = _scaled(right, _VALUES)
    return torch._scaled_mm(left_fp8, right_fp8.T, left_scale, right_scale, out_dtype=left.dtype)


def _scaled(tensor: torch.Tensor, kind: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(kind).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(kind).contiguous(), scale
