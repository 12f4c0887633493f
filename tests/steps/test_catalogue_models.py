"""Each pre-training runtime's real model, on the meta device, under its real topology."""

import json
from concurrent.futures import ProcessPoolExecutor

import pytest

from shunter.api.names import Role
from shunter.planning.draft import env_value
from shunter.training.catalogue import known_config
from tests.support.builders import planned, train_job
from tests.support.launching import forkserver, parameters_by_rank

# With the default tensor x pipeline.
PUBLISHED = {
    "pretrain-llama3.1-8b": (8_030_261_248, 1, 1),
    "pretrain-qwen3-0.6b": (596_049_920, 1, 1),
    "pretrain-qwen3-1.7b": (1_720_574_976, 1, 1),
    "pretrain-qwen3-4b": (4_022_468_096, 2, 1),
    "pretrain-qwen3-8b": (8_190_735_360, 4, 1),
    "pretrain-qwen3-14b": (14_768_307_200, 8, 1),
    "pretrain-qwen3-32b": (32_762_123_264, 8, 2),
    "pretrain-qwen3-30b-a3b": (30_532_122_624, 1, 1),
}


QUICK = ("pretrain-qwen3-4b", "pretrain-qwen3-32b")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.acceptance) for n in PUBLISHED],
)
def test_the_ranks_parts_add_up_to_the_published_count(name, tmp_path):
    plan = planned(train_job(runtime=name))
    repository = env_value(plan.step(Role.MODEL).main, "STORAGE_URI").removeprefix("hf://")
    (tmp_path / "config.json").write_text(json.dumps(known_config(repository)))
    settings = plan.training.parsed.model_copy(update={"dtype": "bf16"})
    # In a child, since the freed weights leave gigabytes of heap, with which `fork` then fails.
    with ProcessPoolExecutor(1, forkserver()) as child:
        size = plan.training.topology.processes
        counts = child.submit(parameters_by_rank, tmp_path, settings, size).result()
    assert (sum(counts), settings.tensor, settings.pipeline) == PUBLISHED[name]
    assert max(counts) < 1.01 * min(counts)
