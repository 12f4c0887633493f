"""Runs the forward and backward passes of a step, over one or more pipeline stages.

PyTorch's own schedules need one shape for all micro-batches, and packed examples have none.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from shunter.training.memory import Workload
from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter_steps.data.store import Example
from shunter_steps.models.fused_loss import OnLogits
from shunter_steps.models.packing import PackedBatch, Policy
from shunter_steps.models.parallel import (
    is_expert,
    is_replica,
    local,
    parallel_style,
    vocab_parallel_argmax,
)
from shunter_steps.models.rope import short_length
from shunter_steps.models.routing import Routing
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.telemetry.means import Means

Tensor = torch.Tensor
Loss = Callable[[Policy, Sequence[Example]], Tensor]


def keep_own_stage(model: Any, world: World) -> None:
    """Replace other stages' layers with identities, so that every parameter keeps its name."""
    layers = model.model.layers
    for index in range(len(layers)):
        if index * world.pipeline // len(layers) != world.stage:
            layers[index] = _Identity()
    if world.stage:
        model.model.embed_tokens = None
    if not world.is_last_stage:
        model.model.norm, model.lm_head = _Identity(), _Identity()


class _Identity(torch.nn.Module):
    def forward(self, hidden: Tensor, **_: Any) -> Tensor:
        return hidden


def exchange(world: World, stage: int, sent: Tensor | None, into: Tensor | None) -> Tensor | None:
    """Send to and receive from a stage at once, so that two stages cannot deadlock."""
    peer = world.peer_in(stage)
    moves = [] if sent is None else [dist.P2POp(dist.isend, sent.detach().contiguous(), peer)]
    moves += [] if into is None else [dist.P2POp(dist.irecv, into, peer)]
    for request in dist.batch_isend_irecv(moves) if moves else []:
        request.wait()
    return into


class PipelineSchedule:
    """One stage's passes over a replica's micro-batches. One rank per replica sums the loss."""

    def __init__(
        self,
        model: Any,
        loss: Loss,
        batches: Sequence[Sequence[Example]],
        dtype: torch.dtype,
        world: World,
        workload: Workload,
    ) -> None:
        self._model, self._dtype, self._world = model, dtype, world
        self._loss, self._examples, self._execution = loss, batches, workload.execution
        short = short_length(model.config)
        uniform = workload.length if workload.batch and workload.batch.uniform else None
        self._batches = [PackedBatch.of(own, world.device, short, uniform) for own in batches]
        if world.context > 1:
            self._batches = [batch.own_part(world) for batch in self._batches]
        self.routings: list[Routing] = []
        self._in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
        self.loss = torch.zeros((), dtype=torch.float64, device=world.device)
        self.means = Means()

    def watch_routers(self, slopes: Tensor | None) -> None:
        """Fill `routings` in the passes to come."""
        pairs = zip(self._batches, self._examples, strict=True)
        self.routings = [Routing(batch.multiplicity * bool(own), slopes) for batch, own in pairs]

    def evaluate(self) -> Tensor:
        """The summed loss, and the number of targets that were the likeliest token."""
        predictions: list[Tensor] = []

        def predict(logits: Tensor) -> None:
            predictions.append(vocab_parallel_argmax(logits, self._world))

        self.forward(predict)
        correct = torch.zeros_like(self.loss)
        if predictions and not self._world.tensor_rank:
            labels = torch.cat([batch.labels for batch in self._batches])
            correct += (torch.cat(predictions) == labels).sum()
        return torch.stack([self.loss, correct])

    def forward(self, on_logits: OnLogits | None = None) -> None:
        """Run only the forward passes."""
        for index in range(len(self._batches)):
            self._with_next(self._forward(index, self._with_previous(None, index), on_logits), None)
            self._in_flight.clear()
            heartbeat.beat()

    def train(self, scale: float) -> Tensor:
        """Run the 1F1B schedule, with each loss multiplied by `scale`. Returns the summed loss."""
        count = len(self._batches)
        ahead = min(self._world.pipeline - 1 - self._world.stage, count)
        for index in range(ahead):
            self._with_next(self._forward(index, self._with_previous(None, index)), None)
        hidden = self._with_previous(None, ahead)
        for oldest in range(count):
            newest = oldest + ahead
            output = self._forward(newest, hidden) if newest < count else None
            self._choose_collectives(is_last=oldest == count - 1)
            gradient = self._backward(self._with_next(output, oldest), scale)
            hidden = self._with_previous(gradient, newest + 1)
        return self.loss

    def _choose_collectives(self, is_last: bool) -> None:
        """Tell FSDP whether the next backward pass frees the weights and reduces the gradients."""
        if isinstance(model := self._model, FSDPModule):
            model.set_reshard_after_backward(is_last or not self._execution.keeps_weights)
            model.set_requires_gradient_sync(is_last or not self._execution.defers_reduction)

    def _forward(
        self, index: int, hidden: Tensor | None, on_logits: OnLogits | None = None
    ) -> Tensor:
        hidden = None if hidden is None else hidden.requires_grad_(torch.is_grad_enabled())
        policy = Policy(
            self._model,
            self._batches[index],
            self._dtype,
            self._world,
            hidden,
            on_logits,
            self.means,
            self.routings[index] if self.routings else None,
        )
        if not self._world.is_last_stage:
            output = policy.hidden_states()
        else:  # an empty micro-batch has no targets, but must still join the collectives
            examples = self._examples[index]
            output = self._loss(policy, examples) if examples else policy.cross_entropy()
            if self._world.has_loss:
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
        """Send a tensor to a stage, and receive that of micro-batch `index` if there is one."""
        if not 0 <= stage < self._world.pipeline:
            return None
        into = None
        if index is not None and index < len(self._batches):
            shape = (*self._batches[index].tokens.shape, self._model.config.hidden_size)
            into = torch.empty(shape, dtype=self._dtype, device=self._world.device)
        return exchange(self._world, stage, sent, into)


def finish_gradients(model: Any, limit: float, world: World) -> float:
    """Sum the gradients that FSDP does not, and clip all. Returns their norm before clipping."""
    gradients = {name: local(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    if world.tensor > 1:
        for name, gradient in gradients.items():
            if parallel_style(model.config.model_type, name) == "per_head":
                dist.all_reduce(gradient, group=world.mesh.get_group("tensor"))
    if world.expert > 1:  # FSDP has averaged them over fewer ranks than the others
        for name in filter(is_expert, gradients):
            gradients[name] /= world.expert
    if world.pipeline > 1 and model.config.tie_word_embeddings:
        for name in gradients.keys() & {EMBEDDINGS, HEAD}:
            other_end = world.pipeline - 1 - world.stage
            exchange(world, other_end, gradients[name], theirs := torch.empty_like(gradients[name]))
            gradients[name] += theirs
    own = [gradient for name, gradient in gradients.items() if not is_replica(name, model, world)]
    norm: float = world.total(torch.nn.utils.get_total_norm(own).double().square()) ** 0.5
    if 0 < limit < norm + 1e-6:
        torch._foreach_mul_(list(gradients.values()), limit / (norm + 1e-6))
    return norm
