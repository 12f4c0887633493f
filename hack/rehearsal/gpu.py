"""An H100 and its peers, as the trainer sees them, on PyTorch's CPU build.

That build's autograd aborts on a fake CUDA tensor. So the tensors are fake CPU tensors, and the
trainer gets a device that calls itself CUDA, which takes it through its CUDA branches.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from torch._decomp import decompositions
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _foreach_utils

from hack.rehearsal.compiler import metered_backend
from hack.rehearsal.meter import Meter
from hack.rehearsal.report import MOST_GRAPHS
from shunter.training.hardware import DEVICES
from shunter.training.memory import CUDA_CONTEXT, GIB, rows_per_loss_chunk
from shunter.training.topology import TOPOLOGY_VARIABLE, Topology
from shunter_steps.models import build, experts, fused_loss
from shunter_steps.models.world import World

MEMORY = DEVICES["h100"] * GIB
_CARD = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=MEMORY,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


class _Device(str):
    """To PyTorch's functions it is the string "cpu"."""

    type = "cuda"


class _World(World):
    def largest(self, value: int) -> int:
        return value  # the other ranks are like this one


@contextmanager
def rehearsed_rank(rank: int, topology: Topology, meter: Meter) -> Iterator[World]:
    """Run as one rank of a job. It changes PyTorch's kernels, so use a process of its own."""
    dist.init_process_group("fake", rank=rank, world_size=topology.processes, store=FakeStore())
    os.environ["WORLD_SIZE"] = str(topology.processes)
    os.environ["LOCAL_WORLD_SIZE"] = str(topology.processes_per_node)
    os.environ[TOPOLOGY_VARIABLE] = topology.model_dump_json()
    # With a kernel of its own, the norm stays one operation that saves its input, as on CUDA.
    library = torch.library.Library("aten", "IMPL")
    library.impl("_fused_rms_norm", decompositions._fused_rms_norm, "CPU")
    _foreach_utils._foreach_supported_types.append(FakeTensor)
    with ExitStack() as stack:
        for owner, name, value in _replacements(topology, meter):
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(meter.running())
        yield _World(rank, topology.processes, cast(torch.device, _Device("cpu")))


def _replacements(topology: Topology, meter: Meter) -> Iterator[tuple[object, str, object]]:
    compile_function, arrange, metered = torch.compile, build.arranged_model, metered_backend(meter)
    node = psutil.virtual_memory()._replace(available=topology.memory or 0)

    def compile_metered(function: Any, backend: str, **options: Any) -> Any:
        assert backend == "inductor"
        torch._dynamo.config.recompile_limit = MOST_GRAPHS  # or a fault would compile every layer
        return compile_function(function, backend=metered, **options)

    def arranged_model(*args: Any) -> Any:
        with unset_fake_temporarily(), meter.paused():  # it is on the meta device
            model = arrange(*args)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        return model

    def evenly(counts: torch.Tensor, experts_per_rank: int, rows: int) -> list[list[int]]:
        ranks = counts.shape[1] // experts_per_rank
        return [[len(range(rank, rows, ranks)) for rank in range(ranks)]] * 2

    yield torch, "compile", compile_metered
    yield torch.cuda, "get_device_properties", lambda _=None: _CARD
    yield torch.cuda, "mem_get_info", lambda _=None: (MEMORY - CUDA_CONTEXT, MEMORY)
    yield torch.cuda, "synchronize", lambda _=None: None
    yield torch.backends.cuda, "is_flash_attention_available", lambda: True
    yield psutil, "virtual_memory", lambda: node
    yield build, "arranged_model", arranged_model
    yield experts, "rows_by_rank", evenly
    yield fused_loss, "rows_per_loss_chunk", lambda size, _: rows_per_loss_chunk(size, True)
