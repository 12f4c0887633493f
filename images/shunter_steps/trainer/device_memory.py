"""The memory of the device that a rank has got: whether the run fits, and what it took."""

import resource

import psutil
import torch

from shunter.training.fit import Device
from shunter.training.memory import Workload
from shunter_steps.core.step import StepError
from shunter_steps.trainer.fit import judge


def check_device(workload: Workload, device: torch.device) -> None:
    topology = workload.topology
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if workload.settings.dtype == "fp8" and (card.major, card.minor) < (8, 9):
            raise StepError(f"{card.name} has no fp8; use dtype=bf16, or an H100")
        available = Device(card.name, card.total_memory)
    elif workload.settings.dtype == "fp8":
        raise StepError("dtype=fp8 needs a GPU such as the H100; use bf16 or fp32")
    else:
        whole = psutil.virtual_memory().total + psutil.swap_memory().total
        share = min(whole, topology.memory or whole) / topology.processes_per_node
        available = Device("its share of the node", share)
    judge(workload, available)


def memory_figures(workload: Workload, device: torch.device) -> dict[str, int]:
    """For summary.json."""
    return {"estimated_memory": round(workload.device), "peak_memory": peak_memory(device)}


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
