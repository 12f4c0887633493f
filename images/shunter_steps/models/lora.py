"""LoRA and DoRA adapters, under the parameter names that peft uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from shunter.training.families import FAMILIES
from shunter.training.settings import Settings
from shunter_steps.models import nf4
from shunter_steps.models.grouped import ALIGNMENT, GroupedLinear, Groups

Tensor = torch.Tensor
_ADAPTER = "default"


def add_adapters(model: Any, settings: Settings, dtype: torch.dtype) -> None:
    """Add adapters to a model on the meta device. Its other weights freeze, in `dtype` or NF4."""
    config = settings.adapter_config(FAMILIES[model.config.model_type])
    plain, rank = DoraLinear if settings.use_dora else LoraLinear, config["r"]
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in config["target_modules"]:
            kind = GroupedLoraLinear if isinstance(module, GroupedLinear) else plain
            adapted = kind(module, rank, config["lora_alpha"] / rank, config["lora_dropout"])
            model.set_submodule(name, adapted)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    if settings.quantize_base:
        for name, layer in nf4.quantized_layers(model).items():
            model.set_submodule(name, nf4.NF4Linear(layer, dtype))


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Compute as the base model does."""
    layers = [module for module in model.modules() if isinstance(module, LoraLinear)]
    for layer in layers:
        layer.forward = layer.base_layer.forward  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class LoraLinear(torch.nn.Module):
    """A linear layer with an adapter. It adds in place, where peft allocates three tensors."""

    def __init__(self, base: torch.nn.Linear, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.base_layer, self._scale, self._dropout = base, scale, dropout
        self.lora_A = _weight(rank, base.in_features)
        self.lora_B = _weight(base.out_features, rank)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = self.base_layer(rows)
        return self._add(outputs, self._dropped(rows)).view(*inputs.shape[:-1], -1)

    def _dropped(self, rows: Tensor) -> Tensor:
        return functional.dropout(rows, self._dropout) if self._dropout and self.training else rows

    def _add(self, outputs: Tensor, rows: Tensor) -> Tensor:
        narrow = functional.linear(rows, self.lora_A[_ADAPTER].weight)
        # A gradient is computed in its operand's layout, and MKL is four times as fast at this one.
        widening = self.lora_B[_ADAPTER].weight.T.contiguous()
        return outputs.addmm_(narrow, widening, alpha=self._scale)


class GroupedLoraLinear(LoraLinear):
    """Experts' matrices, each with an adapter of its own."""

    def __init__(self, base: Any, rank: int, scale: float, dropout: float) -> None:
        super().__init__(base, rank, scale, dropout)
        self.lora_A, self._padding = (
            _weight(base.groups * rank, base.in_features),
            -rank % ALIGNMENT,
        )

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:  # type: ignore[override]
        down, up = (groups.stacked(each[_ADAPTER].weight) for each in (self.lora_A, self.lora_B))
        if self._padding:
            down, up = (functional.pad(m, (0, 0, 0, self._padding)) for m in (down, up.mT))
            up = up.mT
        narrow = groups.times(rows, down.mT) * self._scale
        return groups.times(narrow, up.mT).add_(self.base_layer(rows, groups))


class DoraLinear(LoraLinear):
    """A `LoraLinear` whose rows have a trained magnitude. peft's own cannot be compiled."""

    def __init__(self, base: torch.nn.Linear, rank: int, scale: float, dropout: float) -> None:
        super().__init__(base, rank, scale, dropout)
        self.in_features, self.out_features = base.in_features, base.out_features
        self.lora_magnitude_vector = _weight(base.out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        base, rows = self.base_layer, inputs.flatten(0, -2)
        with torch.no_grad():  # the paper takes the norm as a constant
            factors = self.lora_B[_ADAPTER].weight, self.lora_A[_ADAPTER].weight
            norms = torch.addmm(base.weight, *factors, alpha=self._scale).norm(dim=1)
        outputs, dropped = base(rows), self._dropped(rows)
        plain = outputs if dropped is rows else base(dropped)
        plain = plain if base.bias is None else plain - base.bias
        scales = self.lora_magnitude_vector[_ADAPTER].weight / norms
        adapted: Tensor = outputs - plain + scales * self._add(plain.clone(), dropped)
        return adapted.view(*inputs.shape[:-1], -1)


def _weight(*shape: int) -> Any:
    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(torch.empty(shape, device="meta"))
    return torch.nn.ModuleDict({_ADAPTER: holder})
