"""QLoRA's 4-bit weights. Each row is packed with its own scales, so FSDP can shard the rows."""

from typing import Any

import torch
from torch.nn import functional

from shunter_steps.models.grouped import Groups

_BLOCK = 64
_SCALE_BYTES = 4


def pack(weight: torch.Tensor) -> torch.Tensor:
    rows, blocks = len(weight), -(-weight.shape[1] // _BLOCK)
    if weight.is_meta or not rows:
        return weight.new_empty(rows, blocks * (_BLOCK // 2 + _SCALE_BYTES), dtype=torch.uint8)
    from bitsandbytes.functional import quantize_4bit  # takes a second

    padded = functional.pad(weight.float(), (0, blocks * _BLOCK - weight.shape[1])).contiguous()
    codes, state = quantize_4bit(padded, blocksize=_BLOCK, quant_type="nf4")
    return torch.cat([codes.view(rows, -1), state.absmax.view(torch.uint8).view(rows, -1)], dim=1)


def unpack(packed: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
    rows, blocks = len(packed), -(-columns // _BLOCK)
    if not rows:
        return packed.new_empty(0, columns, dtype=dtype)
    from bitsandbytes.functional import QuantState, dequantize_4bit

    packed = packed.to(torch.uint8)  # PyTorch 2.11's FSDP casts even bytes to the compute dtype
    codes, scales = packed.split(blocks * _BLOCK // 2, dim=1)
    state = QuantState(
        absmax=scales.flatten().clone().view(torch.float32),
        shape=torch.Size([rows, blocks * _BLOCK]),
        dtype=dtype,
        blocksize=_BLOCK,
        quant_type="nf4",
    )
    weight: torch.Tensor = dequantize_4bit(codes.reshape(-1, 1).contiguous(), state)
    return weight[:, :columns]


def quantized_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """The decoder's linear layers. Embeddings, the output layer and adapters are not quantized."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and ".lora_" not in name
    }


class NF4Linear(torch.nn.Module):
    """A frozen linear layer with 4-bit weights."""

    def __init__(self, original: torch.nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        packed = pack(original.weight)
        if packed.is_meta:  # PyTorch 2.11's FSDP shards only floats. Loading brings the real bytes.
            packed = packed.view(torch.float8_e4m3fn)
        self.packed = torch.nn.Parameter(packed, requires_grad=False)
        self.bias, self._dtype = original.bias, dtype

    @property
    def weight(self) -> torch.Tensor:
        """The unpacked weight, which DoRA reads."""
        return unpack(self.packed, self.in_features, self._dtype)

    def forward(self, inputs: torch.Tensor, groups: Groups | None = None) -> torch.Tensor:
        outputs: torch.Tensor = _NF4Matmul.apply(inputs, self.packed, groups)  # type: ignore[no-untyped-call]
        if self.bias is None:
            return outputs
        return outputs + (groups.biases(self.bias) if groups else self.bias)


class _NF4Matmul(torch.autograd.Function):
    """A matmul that unpacks again in the backward pass, so autograd keeps only packed weights."""

    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, packed: torch.Tensor, groups: Groups | None
    ) -> torch.Tensor:
        context.save_for_backward(packed)
        context.columns, context.groups = inputs.shape[-1], groups
        weight = unpack(packed, context.columns, inputs.dtype)
        if groups:
            return groups.times(inputs, groups.stacked(weight).mT)
        return functional.linear(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        weight = unpack(context.saved_tensors[0], context.columns, gradient.dtype)
        if groups := context.groups:
            return groups.times(gradient, groups.stacked(weight)), None, None
        return gradient @ weight, None, None
