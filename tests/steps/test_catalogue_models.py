"""Each pre-training runtime's real model, on the meta device, under its real layout."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from shunter.api.names import Role
from shunter.planning.draft import env_value
from shunter.training.catalogue import known_config
from shunter_steps.models.build import arranged_model
from shunter_steps.models.parallel import is_replica
from shunter_steps.models.world import World
from tests.support.builders import planned, train_job

# With the default tensor x pipeline.
PUBLISHED = {
    "pretrain-llama3.1-8b": (8_030_261_248, 1, 1),
    "pretrain-qwen3-0.6b": (596_049_920, 1, 1),
    "pretrain-qwen3-1.7b": (1_720_574_976, 1, 1),
    "pretrain-qwen3-4b": (4_022_468_096, 2, 1),
    "pretrain-qwen3-8b": (8_190_735_360, 4, 1),
    "pretrain-qwen3-14b": (14_768_307_200, 8, 1),
    "pretrain-qwen3-32b": (32_762_123_264, 8, 2),
}


QUICK = ("pretrain-llama3.1-8b", "pretrain-qwen3-4b", "pretrain-qwen3-32b")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.acceptance) for n in PUBLISHED],
)
def test_the_ranks_parts_add_up_to_the_published_count(name, tmp_path):
    plan = planned(train_job(runtime=name))
    repository = env_value(plan.step(Role.MODEL).main, "STORAGE_URI").removeprefix("hf://")
    (tmp_path / "config.json").write_text(json.dumps(known_config(repository)))
    settings, size = (
        plan.training.parsed.model_copy(update={"dtype": "bf16"}),
        plan.training.topology.processes,
    )
    counts = []
    for rank in range(size):
        # PyTorch's backend for planning: each rank knows its place, and nothing is sent.
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        try:
            world = World(rank, size, torch.device("cpu"), settings.tensor, settings.pipeline)
            model = arranged_model(tmp_path, settings, world)
        finally:
            dist.destroy_process_group()
        own = [p for key, p in model.named_parameters() if not is_replica(key, model, world)]
        assert all(isinstance(parameter, DTensor) and parameter.is_meta for parameter in own)
        counts.append(sum(parameter.to_local().numel() for parameter in own))
    assert (sum(counts), settings.tensor, settings.pipeline) == PUBLISHED[name]
    assert max(counts) < 1.01 * min(counts)
