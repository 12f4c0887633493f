"""What each layer remembers of the sequences under generation."""

import numpy as np
import torch
from torch.nn import functional

Tensor = torch.Tensor


class KVCache:
    """Keys and values, or linear attention's states. The first pass has the prompts.

    Each prompt is in that pass once, and then goes on as its number of `copies`.
    """

    def __init__(
        self, lengths: list[int], copies: list[int], new_tokens: int, device: torch.device
    ) -> None:
        self.prompts = lengths
        """The prompts' lengths. Empty after the first pass."""
        self._copies, self._device = copies, device
        self._lengths = np.repeat(lengths, copies)
        self._capacity = max(lengths) + new_tokens
        self._layers: dict[torch.nn.Module, list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self.last_tokens = torch.tensor(lengths, device=device).cumsum(0) - 1
        """The index of each sequence's last token in the pass."""

    def advance(self, rows: list[int]) -> None:
        """Prepare for a pass with one more token of each of these sequences, in this order."""
        if moved := [(to, row) for to, row in enumerate(rows) if to != row]:
            targets, sources = torch.tensor(moved, device=self._device).T
            for held in (each for layer in self._layers.values() for each in layer):
                held[targets] = held[sources]
        self.positions = torch.from_numpy(self._lengths[rows]).to(self._device)
        self.prompts, self._lengths, self._masks = [], self._lengths[rows] + 1, {}
        self.last_tokens = torch.arange(len(rows), device=self._device)

    def keep_states(self, layer: torch.nn.Module, *states: Tensor) -> None:
        """Keep tensors that have a row for each prompt."""
        copies = torch.tensor(self._copies, device=self._device)
        self._layers[layer] = [state.repeat_interleave(copies, 0) for state in states]

    def states(self, layer: torch.nn.Module) -> list[Tensor]:
        """Views of what a layer keeps, with a row for each sequence."""
        return [held[: len(self._lengths)] for held in self._layers[layer]]

    def keep_prompts(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        size = (len(self._lengths), key.shape[1], self._capacity, key.shape[3])
        self._layers[layer] = [key.new_zeros(size), value.new_zeros(size)]
        for held, new in zip(self._layers[layer], (key, value), strict=True):
            for rows, own in zip(held.split(self._copies), new.split(self.prompts, 2), strict=True):
                rows[:, :, : own.shape[2]] = own

    def attend(
        self,
        layer: torch.nn.Module,
        *parts: Tensor,
        scale: float | None,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Add one token to each sequence, and attend from it."""
        query, *new = parts
        keys, values = (held[:, :, : self._lengths.max()] for held in self.states(layer))
        for held, own in zip((keys, values), new, strict=True):
            held[self.last_tokens, :, self.positions] = own[0].transpose(0, 1)
        # The query heads that share a key head attend as if they were several tokens.
        grouped = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        if sinks is None:
            output = functional.scaled_dot_product_attention(
                grouped, keys, values, attn_mask=self._mask(window), scale=scale
            )
        else:
            scores = (grouped @ keys.mT * (scale or 1)).where(self._mask(window), -torch.inf)
            own = sinks.view(1, keys.shape[1], -1, 1).expand(len(scores), -1, -1, -1)
            output = torch.cat([scores, own], 3).softmax(3)[..., :-1] @ values
        return output.flatten(1, 2)[None]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            ages = self.positions[:, None] - torch.arange(self._lengths.max(), device=self._device)
            self._masks[window] = ((ages >= 0) & (ages < (window or self._capacity)))[:, None, None]
        return self._masks[window]
