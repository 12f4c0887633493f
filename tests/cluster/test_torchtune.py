"""The shipped torchtune-llama3.2-1b, shrunk to a tiny Llama, on a claim that an admin shares."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.builders import claim
from tests.support.cluster_finetune import s3_job, s3_secret, upload
from tests.support.commands import eventually, shunter
from tests.support.s3 import BUCKET
from tests.support.tiny import ROWS, plain_loss, save_rows

ARGS = ["global_batch_size=4", "shuffle=False", "max_steps=2", "optimizer.lr=1e-3"]
SMALL = {"limits": {"nvidia.com/gpu": 0, "cpu": 1, "memory": "4Gi"}, "requests": {"cpu": "500m"}}


@pytest.mark.acceptance
def test_one_node_then_two_from_the_cache(namespace, cluster, s3, tiny_model, tmp_path):
    sources = upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl"))
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3), claim("initializer"))
    user = {"env": {"KUBECONFIG": namespace.user_kubeconfig()}, "check": True}
    losses = {}
    for name, nodes in (("one", 1), ("two", 2)):
        job = s3_job(sources, ARGS, nodes)
        export = {
            "shunter/export-to": f"s3://{BUCKET}/{namespace.name}/{name}",
            "shunter/credentials": "s3",
        }
        job["metadata"] = {"name": name, "annotations": export}
        job["spec"]["runtimeRef"]["name"] = "torchtune-llama3.2-1b"
        job["spec"]["trainer"]["resourcesPerNode"] = SMALL
        namespace.apply(job)
        status = namespace.wait(name, phase="Complete", seconds=300)
        assert status["exportTo"] == export["shunter/export-to"]
        results = s3.read_folder(f"{namespace.name}/{name}")
        assert json.loads(results["summary.json"])["processes"] == nodes
        assert "model/model.safetensors" in results
        losses[name] = [json.loads(line)["loss"] for line in results["metrics.jsonl"].splitlines()]
        for step in ("dataset-initializer", "model-initializer", "prepare"):
            log = namespace.kubectl("logs", f"job/{name}-{step}-0").stdout
            assert ("from the cache" in log) == (name == "two"), log

    with torch.no_grad():
        model, tokenizer = (
            kind.from_pretrained(tiny_model) for kind in (AutoModelForCausalLM, AutoTokenizer)
        )
        assert losses["one"][0] == pytest.approx(
            plain_loss(model, tokenizer, ROWS[:4]).item(), abs=1e-4
        )
    assert losses["two"] == pytest.approx(losses["one"], abs=1e-4)
    top = namespace.volume("initializer")
    assert len({path.stat().st_ino for path in top.glob("*/model/model.safetensors")}) == 1

    shunter("export", "two", "--to", f"s3://{BUCKET}/{namespace.name}/again", **user)
    assert s3.read_folder(f"{namespace.name}/again")["summary.json"] == results["summary.json"]
    shunter("delete", "one", input="", **user)
    eventually(lambda: namespace.names("TrainJob") == ["two"])
    pruned = shunter("cache", "prune", input="y\n", **user).stdout
    assert "deleted job" in pruned, pruned
    assert "Removed 4 item(s)" in pruned, pruned
    assert sorted(path.name[:3] for path in top.iterdir()) == ["cac", "two"]
