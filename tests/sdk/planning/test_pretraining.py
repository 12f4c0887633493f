import json
import re

import pytest

from shunter.api.errors import InvalidInput
from shunter.cli.plan import estimate
from tests.support.builders import container_of, env_of, planned, train_job


def pretrain(runtime="pretrain", args=(), env=None, initializer=None, **trainer):
    variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
    trainer |= {"args": list(args), "env": variables}
    return planned(train_job(runtime=runtime, trainer=trainer, initializer=initializer))


def test_prepare_streams_with_the_dataset_initializers_access():
    dataset = {"storageUri": "s3://b/text", "secretRef": {"name": "reader"}}
    plan = pretrain(initializer={"dataset": dataset})
    assert env_of(plan, "prepare")["SHUNTER_CORPUS_STORAGE_URI"] == "s3://b/text"
    assert container_of(plan, "prepare")["envFrom"] == [
        {"secretRef": {"name": "reader"}, "prefix": "SHUNTER_CORPUS_"},
        {"secretRef": {"name": "reader"}, "prefix": "SHUNTER_SECRET_0_"},
    ]
    assert env_of(plan, "dataset-initializer")["SHUNTER_FETCH"] == "nothing"
    assert env_of(plan, "model-initializer")["SHUNTER_FETCH"] == "tokenizer"
    assert "SHUNTER_FETCH" not in env_of(
        pretrain(args=["model.init=checkpoint"]), "model-initializer"
    )


@pytest.mark.parametrize("budget", ["20m", "20M", "0.02B", "2e7", "20_000k", "20,000,000"])
def test_a_budget_as_people_write_it(budget):
    assert pretrain(args=[f"dataset.max_tokens={budget}"]).training.parsed.max_tokens == 20_000_000


def test_the_benchmark_needs_no_download_and_takes_its_variables():
    plan = pretrain("benchmark-llama3.1-8b", ["max_steps=7"], {"DTYPE": "FP8", "MAX_STEPS": "3"})
    settings = plan.training.parsed
    assert settings.synthetic
    assert settings.dtype == "fp8"
    assert settings.max_steps == 7
    assert json.loads(env_of(plan, "model-initializer")["SHUNTER_FETCH"])["hidden_size"] == 4096
    assert container_of(plan, "node")["resources"]["requests"] == {"cpu": 32, "memory": "596Gi"}
    with pytest.raises(InvalidInput, match="fp8"):
        estimate(plan, "a100", None)

    real = pretrain("benchmark-llama3.1-8b", env={"USE_SYNTHETIC_DATA": "false"})
    assert "fineweb" in env_of(real, "prepare")["SHUNTER_CORPUS_STORAGE_URI"]
    assert pretrain(env={"USE_SYNTHETIC_DATA": "True"}).training.parsed.synthetic


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"runtime": "pretrain-qwen3-32b", "numNodes": 3}, "1, 2, 3, 4, 6, 8, 12 or 24"),
        ({"runtime": "pretrain-qwen3-8b", "numNodes": 3}, "30 or 33"),
        ({"args": ["parallel.tensor=2"], "numNodes": 2}, "1 or 3"),
        ({"args": ["parallel.pipeline=4"], "numNodes": 4}, "1, 2, 3, 5, 6"),
        ({"args": ["model.init=$(A)"]}, "model.init"),
        ({"args": ["dataset.cache=s3://"]}, "s3://bucket/prefix"),
        ({"args": ["dtype=fp8"]}, "H100"),
        ({"args": ["model.lora_rank=8"]}, "LoRA"),
        ({"args": ["dataset.max_tokens=many"]}, "dataset.max_tokens"),
        ({"runtime": "finetune", "args": ["dataset=synthetic"]}, "pretrain runtime"),
        ({"env": {"USE_SYNTHETIC_DATA": "maybe"}}, "USE_SYNTHETIC_DATA"),
        (
            {
                "runtime": "benchmark-llama3.1-8b",
                "initializer": {"dataset": {"storageUri": "s3://b"}},
            },
            "dataset=corpus",
        ),
    ],
)
def test_refusals_give_values_that_would_work(arguments, expected):
    with pytest.raises(InvalidInput, match=re.escape(expected)):
        estimate(pretrain(**arguments), None, None)
