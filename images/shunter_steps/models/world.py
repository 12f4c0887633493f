"""The process group, and this rank's device and position in it."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shunter.api.names import GPUS_VARIABLE
from shunter.training.topology import Topology
from shunter_steps.core.step import StepError
from shunter_steps.telemetry.heartbeat import heartbeat

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This rank's position among the pipeline stages, FSDP's shards and tensor-parallel ranks.

    Neighbouring shards divide the experts among them, or else one sequence.
    """

    rank: int
    size: int
    device: torch.device
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    context: int = 1

    @property
    def shards(self) -> int:
        return self.size // (self.tensor * self.pipeline)

    @property
    def replicas(self) -> int:
        """The number of parts into which a batch is divided."""
        return self.shards // self.context

    @property
    def tensor_rank(self) -> int:
        """Consecutive ranks shard a layer, as they communicate most and so should share a node."""
        return self.rank % self.tensor

    @property
    def shard(self) -> int:
        return self.rank // self.tensor % self.shards

    @property
    def replica(self) -> int:
        return self.shard // self.context

    @property
    def context_rank(self) -> int:
        return self.shard % self.context

    @property
    def expert_rank(self) -> int:
        return self.shard % self.expert

    @property
    def stage(self) -> int:
        return self.rank // (self.tensor * self.shards)

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pipeline - 1

    @property
    def has_loss(self) -> bool:
        """True on the one rank of each replica that counts its loss and its metrics."""
        return self.is_last_stage and not self.tensor_rank and not self.context_rank

    def peer_in(self, stage: int) -> int:
        return self.rank + (stage - self.stage) * self.tensor * self.shards

    @cached_property
    def mesh(self) -> DeviceMesh:
        return self._mesh(pipeline=self.pipeline, data=self.shards, tensor=self.tensor)

    @cached_property
    def expert_mesh(self) -> DeviceMesh:
        """Along `data`, ranks have the same experts, which FSDP shards among them."""
        sizes = {"data": self.shards // self.expert, "expert": self.expert}
        return self._mesh(pipeline=self.pipeline, **sizes)

    @cached_property
    def context_group(self) -> dist.ProcessGroup:
        sizes = {"replica": self.pipeline * self.replicas, "context": self.context}
        return self._mesh(**sizes, tensor=self.tensor).get_group("context")

    def _mesh(self, **sizes: int) -> DeviceMesh:
        kind = torch.device(self.device).type
        mesh = init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups() if dist.get_backend() in ("nccl", "gloo") else []:
            group.set_timeout(collective_timeout())
        return mesh

    def seed_step(self, seed: int, step: int) -> None:
        """Make dropout repeat on the same topology, with no random state to save."""
        torch.manual_seed(zlib.crc32(f"{step} {self.rank}".encode(), seed))

    def total(self, value: torch.Tensor) -> float:
        if self.size > 1:
            dist.all_reduce(value)
        return value.item()

    def gathered(self, value: T) -> list[T]:
        """Each replica's value, as the rank that has its loss gives it."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values[self.size - self.tensor * self.shards :: self.tensor * self.context]

    def barrier(self) -> None:
        self.largest(0)

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        dist.all_reduce(tensor := torch.tensor(value, device=self.device), dist.ReduceOp.MAX)
        return int(tensor.item())


def collective_timeout() -> timedelta:
    """Longer than any stall limit, so that the watchdog is the one to report a stall."""
    limits = heartbeat.limits
    return timedelta(seconds=2 * max(limits.start, limits.step or 0, limits.save))


@contextmanager
def joined_world() -> Iterator[World]:
    if "RANK" not in os.environ:
        raise StepError("the training loop must be started by torchrun")
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # passes of changing sizes fragment fixed segments
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if torch.cuda.is_available():
        if local_size > torch.cuda.device_count():
            raise StepError(
                f"{local_size} processes share {torch.cuda.device_count()} GPU(s); "
                "lower trainer.numProcPerNode"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, timeout=collective_timeout())
    else:
        settle_on_the_cpu()
        device = torch.device("cpu")
        dist.init_process_group("gloo", timeout=collective_timeout())
    yield World(dist.get_rank(), dist.get_world_size(), device)
    # Not after a failure: that would wait for peers, and the error has yet to be logged.
    dist.destroy_process_group()


def settle_on_the_cpu() -> None:
    """Set up for training on the CPU, unless the pod holds GPUs."""
    if gpus := os.environ.get(GPUS_VARIABLE):
        raise StepError(
            f"this node holds {gpus} GPU(s), but PyTorch {torch.__version__} cannot use them; "
            "check that the image is the CUDA one and that the NVIDIA driver is new enough for it"
        )
    # By default, torch starts a thread for each core of the machine, whatever the pod's share.
    if "OMP_NUM_THREADS" not in os.environ and (cpus := os.environ.get("SHUNTER_CPUS")):
        torch.set_num_threads(max(1, int(cpus) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def real_topology(engine: str, device: torch.device) -> Topology:
    """The topology of this launch. A local run may have fewer processes than were planned."""
    processes, local = (int(os.environ.get(f"{scope}WORLD_SIZE", 1)) for scope in ("", "LOCAL_"))
    return Topology(
        engine=engine,
        nodes=processes // local,
        processes_per_node=local,
        on_gpus=device.type == "cuda",
        memory=Topology.from_environment().memory,
    )
