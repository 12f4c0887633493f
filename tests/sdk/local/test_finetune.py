import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.builders import train_job
from tests.support.commands import read_metrics, shunter, write_yaml
from tests.support.tiny import ROWS, assert_adapter_matches_model, plain_loss, save_rows


def finetune(folder, model, rows, *args):
    save_rows(folder / "my data.jsonl", rows)
    sources = {"model": f"file://{model}", "dataset": "file://./my data.jsonl"}
    initializer = {kind: {"storageUri": address} for kind, address in sources.items()}
    job = train_job(runtime="finetune", initializer=initializer, trainer={"args": [*args]})
    return shunter("run", write_yaml(folder, job), "--output", folder / "out")


def test_one_trainjob_becomes_a_model_that_loads(tmp_path, tiny_model):
    args = [
        "model.lora_rank=4",
        "optimizer.lr=0.02",
        "epochs=5",
        "global_batch_size=6",
        "shuffle=false",
    ]
    done, results = finetune(tmp_path, tiny_model, ROWS, *args), tmp_path / "out"
    assert done.returncode == 0, done.output
    assert done.stdout.startswith("Running job on this machine\n")
    assert done.stdout.endswith(f"The model is in {results}/model\n")

    losses = read_metrics(results)
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():
        expected = plain_loss(base, AutoTokenizer.from_pretrained(results / "model"), ROWS[:6])
    assert abs(losses[0] - expected.item()) < 1e-4
    assert losses[-2] < losses[0] - 0.5
    assert read_metrics(results, "step") == list(range(1, 11))
    assert_adapter_matches_model(tiny_model, results)
    assert json.loads((results / "summary.json").read_text())["examples"] == len(ROWS)
    assert sorted(path.stem for path in (results / "logs").iterdir()) == [
        "exporter",
        "prepare",
        "rank-0",
    ]
    assert list((results / "tensorboard").glob("events.*"))


def test_bad_data_fails_before_the_trainer_starts(tmp_path, tiny_model):
    done = finetune(tmp_path, tiny_model, [ROWS[0], {"instruction": "Why?"}])
    assert (done.returncode, "Traceback" in done.output) == (1, False)
    assert 'prepare failed: my data.jsonl line 2 has no answer; fill in "output"' in done.stderr
    assert "node" not in done.stdout
