"""Initial parameter values, read from the base model or drawn from the seed."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from shunter.training.settings import Settings
from shunter_steps.models import nf4
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.parallel import Shard, whole_names
from shunter_steps.models.rounding import round_stochastically

_ROWS_PER_DRAW = 256


@dataclass(frozen=True)
class InitialWeights:
    """A source of initial values that gives the same weights under any topology."""

    model: Any
    base: BaseWeights | None
    settings: Settings
    device: torch.device
    rounded_to: torch.dtype = torch.float32
    """The base weights are rounded to this stochastically, so that earlier training survives."""

    def read(self, name: str, shard: Shard) -> torch.Tensor:
        rows, *columns = shard.spans
        return self._rows(whole_names(name, self.model), shard.whole, rows)[:, *columns]

    def _rows(self, names: list[str], shape: tuple[int, ...], rows: slice) -> torch.Tensor:
        module, is_magnitude, _ = names[0].partition(".lora_magnitude_vector.")
        if is_magnitude:
            return self._base_rows(module, rows, as_trained=True).square().sum(dim=1).sqrt()
        if ".lora_" in names[0]:
            return _initial_lora(names[0], shape, self.settings.seed)[rows].clone()
        if names[0].endswith(".packed"):
            return nf4.pack(self._base_rows(names[0].removesuffix(".packed"), rows))
        if not self.base:
            return self._drawn(names[0], shape, rows)
        plain_names = [name.replace(".base_layer", "") for name in names]
        values = self.base.read(stored := self.base.stored_name(plain_names, shape), rows)
        if self.rounded_to == torch.float32:
            return values
        return round_stochastically(values, self.rounded_to, stored, rows.start)

    def _drawn(self, name: str, shape: tuple[int, ...], rows: slice) -> torch.Tensor:
        """Draw from transformers' distribution, in blocks, so a rank skips most other rows."""
        if len(shape) == 1:
            return torch.full(shape, float(not name.endswith(".bias")))[rows].clone()
        blocks = [torch.empty(0, shape[1], device=self.device)]
        first = rows.start // _ROWS_PER_DRAW * _ROWS_PER_DRAW
        for start in range(first, rows.stop, _ROWS_PER_DRAW):
            seed = zlib.crc32(f"{name} {start}".encode(), self.settings.seed)
            generator = torch.Generator(self.device).manual_seed(seed)
            blocks.append(
                torch.randn(_ROWS_PER_DRAW, shape[1], generator=generator, device=self.device)
            )
        spread: float = self.model.config.initializer_range
        return torch.cat(blocks)[rows.start - first : rows.stop - first] * spread

    def _base_rows(self, module: str, rows: slice, *, as_trained: bool = False) -> torch.Tensor:
        assert self.base
        layer = self.model.get_submodule(module)
        name = f"{module.removesuffix('.base_layer')}.weight"
        stored = self.base.stored_name([name], (layer.out_features, layer.in_features))
        weight = self.base.read(stored, rows).to(self.device, torch.float32)
        if as_trained and hasattr(layer.base_layer, "packed"):
            return nf4.unpack(nf4.pack(weight), layer.in_features, torch.float32)
        return weight


def _initial_lora(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Draw from peft's distribution."""
    weight = torch.zeros(shape)
    if ".lora_A." in name:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
    return weight
