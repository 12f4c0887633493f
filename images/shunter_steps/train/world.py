"""This process's device and its peers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shunter.api.layout import Engine, Layout
from shunter.api.names import GPUS_VARIABLE
from shunter_steps.step import StepError


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    def total(self, value: torch.Tensor) -> float:
        if self.size > 1:
            dist.all_reduce(value)
        return value.item()

    def barrier(self) -> None:
        dist.barrier()


@contextmanager
def joined_world() -> Iterator[World]:
    if "RANK" not in os.environ:
        raise StepError("the training loop must be started by torchrun")
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.cuda.is_available():
        if local_size > torch.cuda.device_count():
            raise StepError(
                f"{local_size} processes share {torch.cuda.device_count()} GPU(s); "
                "lower trainer.numProcPerNode"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        settle_on_the_cpu()
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    yield World(dist.get_rank(), dist.get_world_size(), device)
    # Not after a failure: that would wait for peers, and the error has yet to be logged.
    dist.destroy_process_group()


def settle_on_the_cpu() -> None:
    if gpus := os.environ.get(GPUS_VARIABLE):
        raise StepError(
            f"this node holds {gpus} GPU(s), but PyTorch {torch.__version__} cannot use them; "
            "check that the image is the CUDA one and that the NVIDIA driver is new enough for it"
        )
    # Left alone, torch starts a thread for each core of the machine, whatever the pod's share.
    if "OMP_NUM_THREADS" not in os.environ and (cpus := os.environ.get("SHUNTER_CPUS")):
        torch.set_num_threads(max(1, int(cpus) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def real_layout(engine: Engine, device: torch.device) -> Layout:
    """A laptop may give a job fewer processes and devices than it was planned with."""
    processes, local = (int(os.environ.get(f"{scope}WORLD_SIZE", 1)) for scope in ("", "LOCAL_"))
    return Layout(
        engine=engine,
        nodes=processes // local,
        processes_per_node=local,
        on_gpus=device.type == "cuda",
        memory=Layout.from_environment().memory,
    )
