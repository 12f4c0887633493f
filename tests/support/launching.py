"""Trains several workspaces on a group of ranks.

The ranks are forked from a server that has imported the libraries, which is most of their cost.
"""

import multiprocessing
import os
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.build import arranged_model
from shunter_steps.models.parallel import is_replica, local
from shunter_steps.models.world import World, joined_world
from shunter_steps.train.__main__ import train
from tests.support.commands import free_ports

_PRELOADED = [__name__, "peft", "bitsandbytes", "transformers.models.qwen3.modeling_qwen3"]


def forkserver():
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(_PRELOADED)
    return context


def train_all(work, processes, gpus=False):
    """`work` has each workspace's settings, by its directory."""
    context = multiprocessing.get_context("spawn") if gpus else forkserver()  # CUDA cannot fork
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    env |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    env |= {"OMP_NUM_THREADS": "1"} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    ranks = [
        context.Process(target=_run_rank, args=(work, os.environ | env, rank))
        for rank in range(processes)
    ]
    for rank in ranks:
        rank.start()
    try:
        while running := [rank for rank in ranks if rank.exitcode is None]:
            wait([rank.sentinel for rank in running])
            assert not any(rank.exitcode for rank in ranks)
        assert not any(rank.exitcode for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


def _run_rank(work, env, rank):
    os.environ.clear()
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    with joined_world() as world:
        for directory, entries in work.items():
            groups = dist.get_pg_count()
            model = train(Workspace(Path(directory)), settings := parse_settings(entries), world)
            assert dist.get_pg_count() - groups < 50  # a few meshes, and none made in each pass
            if settings.process_multiple == 1:
                _save_logits(model, world, directory)


def _save_logits(model, world, directory):
    tokens = torch.arange(40, 80, device=world.device)[None]
    with torch.no_grad():
        logits = model.eval()(tokens, example_lengths=[40], use_cache=False).logits
    if world.rank == 0:
        torch.save((tokens.cpu(), logits.float().cpu()), Path(directory, "logits.pt"))


def parameters_by_rank(directory, settings, size):
    """How many parameters each rank would hold, counted on the meta device."""
    counts = []
    for rank in range(size):
        # PyTorch's backend for planning: each rank knows its place, and nothing is sent.
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        sizes = (settings.tensor, settings.pipeline, settings.expert)
        world = World(rank, size, torch.device("cpu"), *sizes)
        model = arranged_model(directory, settings, world)
        dist.destroy_process_group()
        own = [p for key, p in model.named_parameters() if not is_replica(key, model, world)]
        assert all(parameter.is_meta for parameter in own)
        counts.append(sum(local(parameter).numel() for parameter in own))
    return counts
