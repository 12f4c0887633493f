"""torchrun starts this in place of Python, for each process of a distributed recipe."""

import os
import runpy
import sys

import torch.distributed
from torchtune import training

from shunter_steps.step import run_step
from shunter_steps.train.world import settle_on_the_cpu
from shunter_steps.workspace import Workspace


def _run_recipe() -> None:
    del sys.argv[: sys.argv.index("-u") + 1]
    if [word for word in sys.argv if word.startswith("device=")][-1:] == ["device=cpu"]:
        _do_without_cuda()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise


def _do_without_cuda() -> None:
    """The recipes name NCCL, and ask for CUDA's memory, whatever their device."""
    settle_on_the_cpu()
    join = torch.distributed.init_process_group
    vars(torch.distributed)["init_process_group"] = lambda *_, **options: join("gloo", **options)
    for name in ("get_memory_stats", "log_memory_stats", "cleanup_before_training"):
        setattr(training, name, lambda *_, **__: None)


def main() -> None:
    run_step(_run_recipe, Workspace.from_environment().log_file(f"rank-{os.environ['RANK']}"))
