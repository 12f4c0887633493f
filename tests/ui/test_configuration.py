"""The values that Compare shows for a job."""

import json

import pytest

from shunter.backends.base import StoredJob
from shunter.backends.kubernetes.backend import KubernetesBackend
from shunter.training.catalogue import shipped_runtime
from shunter.ui.configuration import configuration
from tests.support.builders import planned, train_job

CLUSTER = KubernetesBackend(None, "team")


def values(runtime="finetune", **spec):
    job = train_job(runtime=runtime, **spec)
    return configuration(CLUSTER, StoredJob(job), planned(job), shipped_runtime(runtime))


@pytest.mark.parametrize(
    ("runtime", "args", "expected"),
    [
        ("finetune", [], {"optimizer.lr": "2e-05", "epochs": "1", "model.lora_rank": None}),
        ("finetune", ["max_steps=5"], {"epochs": None, "dtype": "fp32", "seed": "0"}),
        ("finetune", ["model.lora_rank=4"], {"optimizer.lr": "0.0003", "model.lora_alpha": "8"}),
        ("finetune", ["optimizer.lr=$(LR)"], {"optimizer.lr": "$(LR)"}),
        ("pretrain", [], {"max_steps": "20", "tokenizer.max_seq_len": "256"}),
        ("torchtune-llama3.2-1b", [], {"lr_scheduler.type": None, "method": "full"}),
    ],
)
def test_a_setting_has_the_value_that_the_job_trains_with(runtime, args, expected):
    settings = values(runtime, trainer={"args": args})["Settings"]
    assert {key: settings.get(key) for key in expected} == expected


def test_two_spellings_of_a_value_do_not_differ():
    spelled_out = ["optimizer.lr=0.00002", "shuffle=True", "global_batch_size=8", "epochs=1"]
    assert values(trainer={"args": spelled_out}) == values()


def test_the_runtime_fills_in_the_model_and_the_devices():
    found = values("finetune-llama3.1-8b", trainer={"numNodes": 3})
    assert found["Job"]["model"].startswith("hf://meta-llama/")
    assert found["Resources"]["nodes"] == "3"
    assert int(found["Resources"]["nvidia.com/gpu request"]) > 0
    assert found["Settings"]["dtype"] == "bf16"


@pytest.mark.parametrize("has_runtime", [True, False])
def test_the_environment_has_the_users_variables_and_no_credentials(has_runtime):
    env = [
        {"name": "MODE", "value": "fast"},
        {"name": "DB_PASSWORD", "value": "pin"},
        {"name": "WANDB_API_KEY", "valueFrom": {"secretKeyRef": {"name": "wandb", "key": "k"}}},
    ]
    dataset = {"storageUri": "s3://data/a", "env": [{"name": "HF_TOKEN", "value": "second"}]}
    spec = {"trainer": {"env": env}, "initializer": {"dataset": dataset}}
    job = StoredJob(train_job(**spec))
    found = values(**spec) if has_runtime else configuration(CLUSTER, job, None, None)
    assert found["Job"]["dataset"] == "s3://data/a"
    assert found["Environment"].items() >= {
        ("MODE", "fast"),
        ("DB_PASSWORD", "<hidden>"),
        ("WANDB_API_KEY", "key k of Secret wandb"),
        ("HF_TOKEN (dataset)", "<hidden>"),
    }
    assert "PET_MASTER_ADDR" not in found["Environment"]
    assert '"pin"' not in json.dumps(found)


def test_a_credential_among_a_programs_arguments_does_not_become_a_name():
    trainer = {
        "env": [{"name": "API_KEY", "value": "c2VjcmV0IQ=="}],
        "args": ["c2VjcmV0IQ==", "a=1"],
    }
    settings = values("torch-distributed", trainer=trainer)["Settings"]
    assert settings["arguments"] == "<hidden>"
    assert settings["a"] == "1"
