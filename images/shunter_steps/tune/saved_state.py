"""A recipe's weights and optimizer state in a checkpoint, as blocks like those of Shunter's loop.

A recipe's own save gathers the whole model and optimizer in one process, which is too slow for a
timer or a grace period. Here each process writes and reads only its own shards.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.distributed.tensor import DTensor
from torchtune import training

from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.checkpoint.saved_state import WEIGHT, BlockWriter, SavedState, block_key
from shunter_steps.core.step import StepError
from shunter_steps.models.parallel import Shard, local
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.session import BackgroundWrite

_GATHERED = "state.pt"


class RecipeState:
    """The trained parameters and the optimizer state of a running recipe."""

    def __init__(self, recipe: Any, world: World) -> None:
        self._world = world
        self._parameters = {_plain(n): p for n, p in recipe._model.named_parameters()}
        # With optimizer_in_bwd each parameter has an optimizer of its own.
        self.optimizers: list[Any] = (
            [recipe._optimizer]
            if recipe._optimizer
            else list(recipe._optim_ckpt_wrapper.optim_map.values())
        )
        self._writer = BlockWriter(world)
        # torchao's CPUOffloadOptimizer has no state itself. It wraps one optimizer for each large
        # parameter's copy on the host, and one for all the small parameters on the device.
        self._on_host: dict[torch.Tensor, torch.Tensor] = {}
        self._stateful: list[Any] = []
        for each in self.optimizers:
            if hasattr(each, "param_d2h_map"):
                self._on_host |= each.param_d2h_map
                self._stateful += filter(None, [*each.optim_dict.values(), each.d_opt])
            elif hasattr(each, "state"):
                self._stateful.append(each)
            else:
                problem = f"{type(each).__name__} has no `state` to save in a checkpoint"
                raise StepError(f"{problem}; name another optimizer in optimizer._component_")

    def save(self, directory: Path) -> BackgroundWrite | None:
        blocks = {}
        for name, parameter, state in self._trained():
            for kind, value in {WEIGHT: parameter, **state}.items():
                if self._world.rank and not isinstance(value, DTensor):
                    continue  # a copy of rank 0's
                for label, tensor, shard in self._blocks(kind, value, parameter):
                    if tensor.numel():
                        blocks[block_key(label, name, shard)] = tensor
        return self._writer.save(directory, blocks)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. The optimizer's options, such as its learning rate, stay the job's."""
        is_gathered = _GATHERED in checkpoint.files
        saved = _Gathered(checkpoint, self._names()) if is_gathered else SavedState(checkpoint)
        # `_init_optim_state` does nothing while gradients exist, and those on the host always do.
        gradients = {copy: copy.grad for copy in self._on_host.values()}
        for copy in gradients:
            copy.grad, copy.requires_grad = None, True
        for optimizer in self._stateful:
            _init_optim_state(optimizer)
        for name, parameter, state in self._trained():
            for kind, value in {WEIGHT: parameter, **state}.items():
                for label, tensor, shard in self._blocks(kind, value, parameter):
                    tensor.copy_(saved.read(label, name, shard))
                    if isinstance(value, int | float):
                        state[kind] = type(value)(tensor.item())
            heartbeat.beat()
        for parameter, copy in self._on_host.items():
            copy.requires_grad_(False).copy_(parameter.detach())
            copy.grad = gradients[copy]

    def _names(self) -> list[str]:
        """The parameters' names, in the order of the optimizer's state dict."""
        if self._stateful == self.optimizers:
            return [*self._parameters]
        trained = [name for name, _, _ in self._trained()]
        return sorted(trained, key=lambda name: self._parameters[name] not in self._on_host)

    def _trained(self) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
        states = {p: state for each in self._stateful for p, state in each.state.items()}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                yield name, parameter, states.get(self._on_host.get(parameter, parameter), {})

    def _blocks(
        self, kind: str, value: Any, parameter: torch.Tensor
    ) -> Iterator[tuple[str, torch.Tensor, Shard]]:
        """Views of this process's share of a weight, or of an entry of its optimizer state."""
        if value is None:
            return
        tensor = local(value.detach()) if isinstance(value, torch.Tensor) else torch.tensor(value)
        inner = _inner_tensors(kind, tensor)
        if kind in inner and getattr(value, "shape", None) == parameter.shape:
            yield kind, tensor, Shard.of(parameter, self._world)
            return
        # Any other shard, such as a quantized one, has a meaning only in the same topology.
        is_a_shard = isinstance(value, DTensor) and self._world.size > 1
        owner = f" of rank {self._world.rank}/{self._world.size}" if is_a_shard else ""
        for label, whole in inner.items():
            yield label + owner, whole.view(-1), Shard.entire([whole.numel()])


class _Gathered:
    """A checkpoint of release 0.1.0: the recipe's own state at the end of an epoch."""

    def __init__(self, checkpoint: Checkpoint, names: list[str]) -> None:
        state = torch.load(checkpoint.directory / _GATHERED, "cpu", mmap=True, weights_only=True)
        self._step = checkpoint.step
        self._weights = state.get(training.ADAPTER_KEY) or state[training.MODEL_KEY]
        if "offloaded" in (saved := state[training.OPT_KEY]):
            inner = [*saved["offloaded"], saved.get("on-device", {"state": {}})]
            in_order = (own["state"][k] for own in inner for k in sorted(own["state"]))
            states = dict(zip(names, in_order, strict=True))
        elif "param_groups" in saved:  # by position, or by name
            states = {names[k] if isinstance(k, int) else k: v for k, v in saved["state"].items()}
        else:
            states = {name: next(iter(own["state"].values())) for name, own in saved.items()}
        self._states = {_plain(name): own for name, own in states.items()}

    def read(self, kind: str, name: str, shard: Shard) -> torch.Tensor:
        tensors = {WEIGHT: self._weights[name]} | dict(_entries(self._states.get(name, {})))
        if kind not in tensors:
            problem = f"the checkpoint of step {self._step} has no {kind} for {name}"
            raise StepError(f"{problem}; restore its optimizer and its number of processes")
        block: torch.Tensor = tensors[kind].reshape(shard.whole)[shard.spans]
        return block


def _entries(state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for kind, value in state.items():
        if isinstance(value, Mapping):  # bitsandbytes nests some in its state_dict
            yield from _entries(value)
        elif value is not None:
            yield from _inner_tensors(kind, torch.as_tensor(value)).items()


def _inner_tensors(kind: str, tensor: Any) -> dict[str, torch.Tensor]:
    """torchao's optimizers keep a moment as a subclass that wraps its codes and scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {kind: tensor}
    return {f"{kind}.{name}": getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _plain(name: str) -> str:
    """Activation checkpointing adds a wrapper's name to a parameter's name."""
    return name.replace("_checkpoint_wrapped_module.", "")
