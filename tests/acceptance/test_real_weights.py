import json
import os
from pathlib import Path
from statistics import mean

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter.api.settings import parse_settings
from shunter_steps.train.data_order import DataOrder
from tests.support.builders import train_job
from tests.support.cluster_finetune import local_losses, s3_job, s3_secret, upload
from tests.support.commands import read_metrics, shunter, write_yaml
from tests.support.tiny import assert_adapter_matches_model, plain_loss
from tests.support.usage import reporting_usage

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def seed_tasks():
    path = Path(os.environ.get("SEED_TASKS", "")).absolute()
    if not path.is_file():
        pytest.skip("set SEED_TASKS to the Self-Instruct seed tasks, in Alpaca format")
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(
        snapshot_download(MODEL, allow_patterns=patterns, local_dir=tmp_path_factory.mktemp("base"))
    )


def test_two_epochs_of_the_seed_tasks(tmp_path, seed_tasks, base):
    args = ["model.lora_rank=8", "optimizer.lr=1e-3", "epochs=2", "batch_size=2"]
    sources = {
        "model": {"storageUri": f"hf://{MODEL}"},
        "dataset": {"storageUri": f"file://{seed_tasks}"},
    }
    job = write_yaml(
        tmp_path, train_job(runtime="finetune", initializer=sources, trainer={"args": args})
    )
    with reporting_usage("two epochs"):
        shunter("run", "--local", job, "--output", results := tmp_path / "out", check=True)

    rows, losses = json.loads(seed_tasks.read_text()), read_metrics(results)
    summary = json.loads((results / "summary.json").read_text())
    first = [rows[index] for index in DataOrder(len(rows), parse_settings(args)).batch(1)]
    tokenizer = AutoTokenizer.from_pretrained(base)
    with torch.no_grad():
        before, after = (
            plain_loss(
                AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer, first
            ).item()
            for folder in (base, results / "model")
        )
    gap, change = assert_adapter_matches_model(base, results)
    print(f"step 1: {losses[0]:.7f}, transformers: {before:.7f}, after training: {after:.4f}")
    # Batches differ more than one epoch improves them, so compare epochs: their rows are the same.
    half = len(losses) // 2
    print(f"epoch 1: {mean(losses[:half]):.4f}, epoch 2: {mean(losses[half:]):.4f}")
    print(f"logits: adapter to model {gap:.1e}, model to base {change:.2f}")
    print(f"{summary['tokens_seen'] / summary['seconds']:.0f} tokens/s")
    assert summary["examples"] == len(rows)
    assert losses[0] == pytest.approx(before, abs=1e-4)
    assert after < before
    assert mean(losses[half:]) < mean(losses[:half])


def test_two_nodes_equal_one_local_process(
    nodes, namespace, cluster, s3, tmp_path, seed_tasks, base
):
    args = ["model.lora_rank=8", "max_steps=10", "global_batch_size=4", "tokenizer.max_seq_len=192"]
    sources = upload(s3, base, seed_tasks)
    expected = local_losses(tmp_path, s3, sources, args)
    namespace.apply(s3_secret(cluster, s3), s3_job(sources, args, nodes=2))
    namespace.wait(phase="Complete", seconds=900)
    losses = read_metrics(namespace.volume("initializer-job") / "output")
    largest = max(abs(ours - local) for ours, local in zip(losses, expected, strict=True))
    print(f"\nlargest difference: {largest:.1e}")
    assert (len(losses), losses) == (10, pytest.approx(expected, abs=1e-4))
