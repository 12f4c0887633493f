"""AdamW under the vendor's ZeRO-1: a replica keeps some rows of each parameter's state, in fp32.

Every tensor of a step exists on the device before the first, and so does the learning rate.
The first step, a later one and one after resuming are then the same graphs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla
from neuronx_distributed.optimizer import NeuronZero1Optimizer
from neuronx_distributed.parallel_layers import parallel_state
from neuronx_distributed.parallel_layers.grads import allreduce_sequence_parallel_gradients

from shunter.training.settings import Settings
from shunter_steps.checkpoint.saved_state import MOMENTS, WEIGHT
from shunter_steps.models.parallel import Shard, ShardReader, shard_dimension
from shunter_steps.trainium.cores import Cores
from shunter_steps.trainium.model import read_shards, shards_of

# optimum-neuron's choice, as buckets of over 140 MB are known to give NaN.
_BUCKET_MB = 130
# The vendor measures the norm only when it clips.
_NO_LIMIT = 1e30


@dataclass(frozen=True)
class _OptimizerShard:
    parameter: Any
    master: Any
    parts: dict[str, Shard]
    """The shards that `master` holds, from its top. Any further rows are padding."""


class ShardedAdamW:
    """AdamW over this rank's rows of the fp32 master weights."""

    def __init__(self, model: Any, settings: Settings, cores: Cores) -> None:
        self._cores = cores
        names = {parameter: name for name, parameter in model.named_parameters()}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in names if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in names if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._zero = NeuronZero1Optimizer(
            groups,
            torch.optim.AdamW,
            optimizer_dtype=torch.float32,
            grad_clipping=True,
            max_norm=settings.clip_grad_norm or _NO_LIMIT,
            pin_layout=False,
            sharding_groups=parallel_state.get_data_parallel_replica_groups(),
            grad_norm_groups=parallel_state.get_tensor_model_parallel_replica_groups(),
            bucket_cap_mb_all_gather=max(1, _BUCKET_MB // cores.replicas),
            bucket_cap_mb_reduce_scatter=_BUCKET_MB,
            use_grad_acc_hook=True,
            higher_cc_precision=True,
            save_master_weights=True,
            betas=(0.9, settings.adam_beta2),
            capturable=True,
        )
        self._shares = []
        for whole, own in zip(groups, self._zero.base_optimizer.param_groups, strict=True):
            for parameter, master in zip(whole["params"], own["params"], strict=True):
                rows = range(cores.replica * len(master), (cores.replica + 1) * len(master))
                parts = shards_of(names[parameter], parameter.shape, rows, cores)
                self._shares.append(_OptimizerShard(parameter, master, parts))
                parameter.main_grad = torch.zeros(parameter.shape).to(cores.device)
                master.main_grad = parameter.main_grad

    def load(self, sources: dict[str, ShardReader], steps_taken: int) -> None:
        """`sources` has WEIGHT, and the MOMENTS unless they are zero."""
        device = self._cores.device
        for share in self._shares:
            with torch.no_grad():
                share.master.copy_(_padded(share, sources[WEIGHT]))
            state = {kind: _padded(share, sources.get(kind)).to(device) for kind in MOMENTS}
            state["step"] = self._cores.number(steps_taken).sum()
            self._zero.base_optimizer.state[share.master] = state
        torch_xla.sync()  # or the loading would be a part of whichever graph came next

    def own_blocks(self, kind: str) -> Iterator[tuple[str, Shard, torch.Tensor]]:
        """Yield this rank's blocks of one kind. Over all ranks, each value appears once."""
        for share in self._shares:
            state = self._zero.base_optimizer.state[share.master]
            values = (share.master if kind == WEIGHT else state[kind]).detach().cpu()
            for name, part in share.parts.items():
                height = part.shape[0]
                if not self._cores.tensor_rank or shard_dimension("llama", name) is not None:
                    yield name, part, values[:height].clone()
                values = values[height:]

    def step(self, lr: float) -> torch.Tensor:
        """Average, clip and apply the replicas' gradients. Returns their norm before clipping."""
        on_device = self._cores.number(lr)
        for group in self._zero.param_groups:
            group["lr"] = on_device
        # Each tensor rank has run the norms on its own part of the sequence.
        allreduce_sequence_parallel_gradients(self._zero)
        self._zero.step()
        self._zero.zero_grad()
        norm: torch.Tensor = self._zero.grad_norm
        return norm


def _padded(share: _OptimizerShard, source: ShardReader | None) -> torch.Tensor:
    values = torch.zeros(share.master.shape)
    if source and share.parts:
        rows = read_shards(source, share.parts)
        values[: len(rows)] = rows
    return values
