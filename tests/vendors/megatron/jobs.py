"""Small jobs for these tests, and processes to run them in."""

import json
import multiprocessing
import os
import shutil
import tempfile
import traceback

import numpy as np
import torch
import torch.distributed as dist
from megatron.bridge.training.config import runtime_config_update

from shunter.training.engines import estimate_workload
from shunter.training.engines.megatron import MegatronSpec
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import finish_store, open_store, write_shards
from shunter_steps.megatron.config import configure, load_recipe, model_bridge
from shunter_steps.megatron.data import Samples
from shunter_steps.models.world import World
from shunter_steps.train.__main__ import train
from tests.support.tiny import save_model

RECIPE_OF = {"qwen3": "qwen3_8b_pretrain_config", "llama": "llama31_8b_pretrain_config"}
LENGTH, SEQUENCES = 16, 21
ARGS = ["pretrain=true", "max_steps=10", "global_batch_size=4", f"tokenizer.max_seq_len={LENGTH}"]


def small_workspace(root, family="qwen3", **changes):
    workspace = Workspace(root)
    save_model(workspace.model, family, **{"vocab_size": 260, "initializer_range": 0.05} | changes)
    workspace.prepared.mkdir()
    tokens = np.random.RandomState(0).zipf(1.3, LENGTH * SEQUENCES) % 256
    counts = write_shards(workspace.prepared, [tokens.astype(np.uint32)])
    finish_store(workspace.prepared, counts | {"documents": 1, "stop_tokens": [257]})
    return workspace


def settings_of(*args):
    return parse_settings([*ARGS, *args])


def shape_of(workspace):
    return Shape.of(json.loads((workspace.model / "config.json").read_bytes()))


def data_of(workspace, settings):
    examples, held_out = open_store(workspace.prepared, settings, shape_of(workspace)).split(
        settings
    )
    return examples, held_out, DataOrder(len(examples), settings)


def plain_recipe(name, bridge):
    """Less the one setting that is valid only with Transformer Engine."""
    config = load_recipe(name, bridge)
    config.model.apply_rope_fusion = False
    return config


def validated_config(workspace, *args, recipe=None, processes=1):
    """As it is when `pretrain` has checked it, and starts to build."""
    settings, shape = settings_of(*args), shape_of(workspace)
    examples, _, order = data_of(workspace, settings)
    topology = Topology(engine=MegatronSpec.name, processes_per_node=processes, on_gpus=True)
    config = plain_recipe(recipe or RECIPE_OF[shape.model_type], model_bridge(workspace.model))
    samples = Samples.for_training(examples, order)
    configure(config, estimate_workload(shape, settings, topology), samples, order.steps)
    os.environ["WORLD_SIZE"] = str(processes)
    runtime_config_update(config)
    return config


def on_ranks(count, work):
    """What `work(rank)` returns or raises in each process. Forked, since importing takes long."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as directory:
        ranks = [
            context.Process(target=_as_rank, args=(work, rank, count, directory), daemon=True)
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        return [torch.load(f"{directory}/{rank}", weights_only=False) for rank in range(count)]


def _as_rank(work, rank, count, directory):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=count)
    try:
        outcome = work(rank)
    except BaseException as error:
        traceback.print_exc()
        outcome = error
    torch.save(outcome, f"{directory}/{rank}")


def read_metrics(workspace):
    return [json.loads(line) for line in workspace.metrics.read_text().splitlines()]


def by_shunters_loop(workspace, *args):
    """The copy of the workspace in which it ran, and the weights that it reached."""
    copy = Workspace(shutil.copytree(workspace.root, workspace.root.with_name("loop")))
    settings = settings_of(*args, "dtype=fp32")
    cpu = World(0, 1, torch.device("cpu"))
    (state,) = on_ranks(1, lambda _: train(copy, settings, cpu).state_dict())
    return copy, state
