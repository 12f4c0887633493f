import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.builders import train_job
from tests.support.commands import cli, read_metrics, write_yaml
from tests.support.tiny import ROWS, assert_adapter_matches_model, plain_loss, save_rows


def finetune(
    folder, model, rows, *args, runtime="finetune", annotations=None, output=True, **trainer
):
    save_rows(folder / "my data.jsonl", rows)
    sources = {"model": f"file://{model}", "dataset": "file://./my data.jsonl"}
    initializer = {kind: {"storageUri": address} for kind, address in sources.items()}
    trainer["args"] = [*args]
    job = train_job("job", runtime, annotations, initializer=initializer, trainer=trainer)
    return cli("run", write_yaml(folder, job), *(["--output", folder / "out"] if output else []))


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
    (results / "model").rename(tmp_path / "moved")
    assert cli("delete", "job", input="").returncode == 2
    (tmp_path / "moved").rename(results / "model")
    cli("delete", "job", input="", check=True)  # the results are in --output too

    assert "file://" in cli("cache").stdout
    assert cli("cache", "prune", "--older-than", "1").stdout.startswith("Removed 0 ")
    assert cli("cache", "prune").stdout.startswith("Removed 1 ")
    assert cli("cache", "list").stdout == "Nothing is cached on this machine\n"


def test_a_gpu_runtime_of_torchtune_runs_here_and_its_results_are_guarded(tmp_path, tiny_model):
    args = [
        "global_batch_size=4",
        "model.lora_rank=4",
        "optimizer.lr=0.02",
        "lr_scheduler.num_warmup_steps=0",
    ]
    done = finetune(
        tmp_path, tiny_model, ROWS, *args, runtime="torchtune-llama3.2-1b", output=False
    )
    assert done.returncode == 0, done.output
    assert "3/3 steps" in done.stdout, done.output

    for answer in ("", "n\n"):
        kept = cli("delete", "job", input=answer)
        assert kept.returncode == 2
        assert "--yes" in kept.stderr
    assert "--to: " in cli("export", "job").stderr
    cli("export", "job", "--to", "file://./sent", cwd=tmp_path, check=True)
    weights = tmp_path / "sent/model/model.safetensors"
    weights.rename(tmp_path / "away")
    assert cli("delete", "job", input="").returncode == 2
    (tmp_path / "away").rename(weights)
    cli("delete", "job", input="", check=True)
    assert_adapter_matches_model(tiny_model, tmp_path / "sent")


def test_a_destination_that_cannot_be_written_fails_before_the_trainer_starts(tmp_path, tiny_model):
    done = finetune(
        tmp_path, tiny_model, ROWS, annotations={"shunter/export-to": "file://./job.yaml/a"}
    )
    assert "shunter/export-to: " in done.stderr
    assert "node" not in done.stdout


def test_bad_data_fails_before_the_trainer_starts(tmp_path, tiny_model):
    done = finetune(tmp_path, tiny_model, [ROWS[0], {"instruction": "Why?"}])
    assert done.returncode == 1
    assert "Traceback" not in done.output
    assert "my data.jsonl line 2" in done.stderr
    assert "node" not in done.stdout


def test_a_complete_job_gets_more_steps_from_its_last_state(tmp_path, tiny_model):
    args = ["model.lora_rank=4", "optimizer.lr=0.02", "lr_scheduler.type=constant", "max_steps=3"]
    annotations = {"shunter/export-to": f"file://{tmp_path}/sent"}
    assert not finetune(tmp_path, tiny_model, ROWS, *args, annotations=annotations).returncode
    for settings in ([], ["max_steps=3"], ["epochs=9"]):
        assert "shunter resume job max_steps=6" in cli("resume", "job", *settings).stderr
    assert "--replace" in cli("resume", "job", "max_steps=5").stderr

    cli("resume", "job", "max_steps=5", "--to", "file://./more", cwd=tmp_path, check=True)
    assert read_metrics(tmp_path / "more", "step") == [1, 2, 3, 4, 5]
    timings = [read_metrics(tmp_path / name, "seconds") for name in ("out", "sent", "more")]
    assert timings[0] == timings[1] == timings[2][:3]  # those steps were not trained again
