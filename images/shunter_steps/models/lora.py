"""LoRA adapters, under the parameter names that peft uses."""

from typing import Any

import torch
from torch.nn import functional

from shunter.training.settings import Settings
from shunter_steps.models import nf4

_ADAPTER = "default"


def add_adapters(model: Any, settings: Settings, dtype: torch.dtype) -> None:
    """Add adapters to a model on the meta device. Its other weights freeze, in `dtype` or NF4."""
    config = settings.adapter_config
    if settings.use_dora:
        from peft import LoraConfig, inject_adapter_in_model  # takes seconds

        inject_adapter_in_model(LoraConfig(**config), model, low_cpu_mem_usage=True)
    else:
        model.requires_grad_(False)
        rank, scale = config["r"], config["lora_alpha"] / config["r"]
        for name, module in list(model.named_modules()):
            if name.rpartition(".")[2] in config["target_modules"]:
                model.set_submodule(name, LoraLinear(module, rank, scale, config["lora_dropout"]))
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    if settings.quantize_base:
        for name, layer in nf4.quantized_layers(model).items():
            model.set_submodule(name, nf4.NF4Linear(layer, dtype))


class LoraLinear(torch.nn.Module):
    """A linear layer with an adapter. It adds in place, where peft allocates three tensors."""

    def __init__(self, base: torch.nn.Linear, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.base_layer, self._scale, self._dropout = base, scale, dropout
        self.lora_A = _factor(rank, base.in_features)
        self.lora_B = _factor(base.out_features, rank)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        outputs = self.base_layer(rows)
        if self._dropout:
            rows = functional.dropout(rows, self._dropout, self.training)
        narrow = functional.linear(rows, self.lora_A[_ADAPTER].weight)
        # A gradient is computed in its operand's layout, and MKL is four times as fast at this one.
        widening = self.lora_B[_ADAPTER].weight.T.contiguous()
        adapted: torch.Tensor = outputs.addmm_(narrow, widening, alpha=self._scale)
        return adapted.view(*inputs.shape[:-1], -1)


def _factor(rows: int, columns: int) -> Any:
    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(torch.empty(rows, columns, device="meta"))
    return torch.nn.ModuleDict({_ADAPTER: holder})
