"""Runs micro-batches through a model whose layers may be spread over stages.

PyTorch's own schedules need one shape for all micro-batches, and packed examples have none.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from shunter_steps.data.store import Example
from shunter_steps.models.long_rope import short_length
from shunter_steps.models.packing import Packed
from shunter_steps.models.world import World

Tensor = torch.Tensor


def keep_own_stage(model: Any, world: World) -> None:
    """The other layers keep their places, so that every parameter keeps its name."""
    layers = model.model.layers
    for index in range(len(layers)):
        if index * world.pipeline // len(layers) != world.stage:
            layers[index] = _Elsewhere()
    if world.stage:
        model.model.embed_tokens = None
    if not world.is_last_stage:
        model.model.norm, model.lm_head = _Elsewhere(), _Elsewhere()


class _Elsewhere(torch.nn.Module):
    def forward(self, hidden: Tensor, **_: Any) -> Tensor:
        return hidden


def exchange(world: World, stage: int, sent: Tensor | None, into: Tensor | None) -> Tensor | None:
    """Both at once, or two stages that each send first would wait for ever."""
    if not 0 <= stage < world.pipeline:
        return None
    peer = world.peer_in(stage)
    moves = [] if sent is None else [dist.P2POp(dist.isend, sent.detach().contiguous(), peer)]
    moves += [] if into is None else [dist.P2POp(dist.irecv, into, peer)]
    for request in dist.batch_isend_irecv(moves) if moves else []:
        request.wait()
    return into


class Pass:
    """One stage's part in a batch. Only one process of each replica counts the summed `loss`."""

    def __init__(
        self, model: Any, batches: Sequence[Sequence[Example]], dtype: torch.dtype, world: World
    ) -> None:
        self._model, self._dtype, self._world = model, dtype, world
        short = short_length(model.config)
        self._batches = [Packed.of(examples, world.device, short) for examples in batches]
        self._in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
        self.loss = torch.zeros((), dtype=torch.float64, device=world.device)

    def evaluate(self) -> Tensor:
        for index in range(len(self._batches)):
            self._with_next(self._forward(index, self._with_previous(None, index)), None)
            self._in_flight.clear()
        return self.loss

    def train(self, scale: float) -> Tensor:
        """One forward, then one backward: at most as many are in flight as there are stages."""
        count = len(self._batches)
        ahead = min(self._world.pipeline - 1 - self._world.stage, count)
        for index in range(ahead):
            self._with_next(self._forward(index, self._with_previous(None, index)), None)
        hidden = self._with_previous(None, ahead)
        for oldest in range(count):
            newest = oldest + ahead
            output = self._forward(newest, hidden) if newest < count else None
            gradient = self._backward(self._with_next(output, oldest), scale)
            hidden = self._with_previous(gradient, newest + 1)
        return self.loss

    def _forward(self, index: int, hidden: Tensor | None) -> Tensor:
        hidden = None if hidden is None else hidden.requires_grad_(torch.is_grad_enabled())
        output = self._batches[index].through(self._model, hidden, self._dtype, self._world)
        if self._world.is_last_stage and not self._world.tensor_rank:
            self.loss += output.detach()
        self._in_flight.append((hidden, output))
        return output

    def _backward(self, gradient: Tensor | None, scale: float) -> Tensor | None:
        hidden, output = self._in_flight.popleft()
        (output * scale).backward() if gradient is None else output.backward(gradient)
        return None if hidden is None else hidden.grad

    def _with_previous(self, gradient: Tensor | None, index: int) -> Tensor | None:
        return self._with(self._world.stage - 1, gradient, index)

    def _with_next(self, output: Tensor | None, index: int | None) -> Tensor | None:
        return self._with(self._world.stage + 1, output, index)

    def _with(self, stage: int, sent: Tensor | None, index: int | None) -> Tensor | None:
        """Sends, and receives what belongs to micro-batch `index` if there is one."""
        into = None
        if index is not None and index < len(self._batches) and 0 <= stage < self._world.pipeline:
            shape = (*self._batches[index].tokens.shape, self._model.config.hidden_size)
            into = torch.empty(shape, dtype=self._dtype, device=self._world.device)
        return exchange(self._world, stage, sent, into)
