"""Training in plain transformers with peft: the reference for results, and the peer for speed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shunter.training.families import FAMILIES
from shunter.training.settings import Settings
from shunter_steps.data.store import Example, count_targets
from shunter_steps.models.initial_weights import InitialWeights
from shunter_steps.models.parallel import Shard
from shunter_steps.models.world import World

_NO_TARGET = -100


class PlainTrainer:
    """AdamW on a transformers model, with padded batches. It starts from Shunter's weights."""

    def __init__(self, model: Any, settings: Settings, world: World) -> None:
        if settings.uses_lora:
            from peft import LoraConfig, inject_adapter_in_model

            config = settings.adapter_config(FAMILIES[model.config.model_type])
            inject_adapter_in_model(LoraConfig(**config), model)
        drawn = InitialWeights(model, None, settings, world.device)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
            if settings.from_scratch or ".lora_A." in name:
                parameter.data.copy_(drawn.read(name, Shard.of(parameter, world)))
        self.model, self._settings, self._device = model.train(), settings, world.device
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, weight_decay=0.0, fused=True)

    def step(self, batch: Sequence[Example], lr: float, tokens_per_pass: int) -> dict[str, float]:
        """Update the model. Returns the loss and the gradient norm."""
        self._optimizer.zero_grad()
        loss, targets = torch.zeros((), device=self._device), count_targets(batch)
        in_bf16 = self.model.get_input_embeddings().weight.dtype == torch.bfloat16
        for examples in _passes(batch, tokens_per_pass):
            with torch.autocast(self._device.type, torch.bfloat16, enabled=in_bf16):
                inputs = padded(examples, self._device)
                part = self.model(**inputs, num_items_in_batch=targets, use_cache=False).loss
            part.backward()
            loss += part.detach()
        norm = torch.nn.utils.clip_grad_norm_(self._trained, self._settings.clip_grad_norm)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        return {"loss": loss.item(), "grad_norm": norm.item()}  # waits for the device


def padded(examples: Sequence[Example], device: torch.device) -> dict[str, torch.Tensor]:
    """A batch, padded on the right, where causal attention needs no mask."""
    size = (len(examples), max(len(example.tokens) for example in examples))
    tokens, labels = np.zeros(size, np.int64), np.full(size, _NO_TARGET, np.int64)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)] = example.tokens
        labels[row, np.flatnonzero(example.is_target)] = example.tokens[example.is_target]
    arrays = {"input_ids": tokens, "labels": labels}
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def _passes(batch: Sequence[Example], tokens: int) -> Iterator[list[Example]]:
    """Group examples of like length, which need little padding."""
    rest = sorted(batch, key=lambda example: -len(example.tokens))
    while rest:
        count = max(1, tokens // len(rest[0].tokens))
        yield rest[:count]
        rest = rest[count:]
