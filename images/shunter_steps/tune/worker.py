"""shunter-tune-worker, which torchrun starts in place of Python for a distributed recipe."""

import runpy
import sys

import torch.distributed
from torchtune import training

from shunter_steps.models.world import collective_timeout, settle_on_the_cpu
from shunter_steps.trainer.process import run_trainer


def _run_recipe() -> None:
    del sys.argv[: sys.argv.index("-u") + 1]
    on_a_cpu = [word for word in sys.argv if word.startswith("device=")][-1:] == ["device=cpu"]
    if on_a_cpu:
        _do_without_cuda()
    join = torch.distributed.init_process_group
    vars(torch.distributed)["init_process_group"] = lambda backend: join(
        "gloo" if on_a_cpu else backend, timeout=collective_timeout()
    )
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise


def _do_without_cuda() -> None:
    """Disable the recipes' CUDA memory statistics, which they collect on any device."""
    settle_on_the_cpu()
    for name in ("get_memory_stats", "log_memory_stats", "cleanup_before_training"):
        setattr(training, name, lambda *_, **__: None)


def main() -> None:
    run_trainer(lambda _: _run_recipe())
