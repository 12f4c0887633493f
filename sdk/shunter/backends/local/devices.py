"""Shares this machine's cores and GPUs among the nodes of a run."""

import functools
import os
import shutil
import subprocess

import psutil


def device_variables(
    node: int, nodes: int, processes: str, gpus_wanted: int, *, any_layout: bool
) -> dict[str, str]:
    """`processes` is the plan's PET_NPROC_PER_NODE. Shunter's loop trains alike on `any_layout`."""
    gpus = _gpus()
    share = gpus_per_node(nodes)
    count = int(processes) if processes.isdecimal() else max(1, min(gpus_wanted, share))
    if any_layout and share:
        count = min(count, share)
    variables = {"PET_NPROC_PER_NODE": str(count)}
    if gpus:
        # Two processes cannot share a GPU under NCCL, so with too few the run stays on the CPU.
        own = gpus[node * count : (node + 1) * count] if nodes * count <= len(gpus) else []
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(max(1, _cores() // (nodes * count)))
    return variables


def gpus_per_node(nodes: int) -> int:
    return len(_gpus()) // nodes


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    physical = psutil.cpu_count(logical=False) or 1
    # Hyper-threads slow matrix products down, but a small VM reports its two cores as one.
    return min(allowed or 1, max(physical, 2))


@functools.cache
def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
