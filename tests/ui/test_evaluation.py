"""One real run's report and best step, through the SDK, the command line and the page."""

import json

import pytest

from shunter import FileInitializer, Initializer, TrainerClient
from shunter.options import Name, Rewards, TrainerArgs
from tests.support.commands import cli
from tests.support.tiny import save_rows

ROWS = [{"instruction": f"<b>Say {n}</b>", "output": "abcdef"[n:]} for n in range(5)]
SETTINGS = ["max_steps=3", "dataset.held_out=2", "run_val_every_n_steps=1", "save_every_n_steps=1"]


def test_the_report_and_a_checkpoint_reach_the_user(tmp_path, tiny_model, page, serve):
    data = save_rows(tmp_path / "rows.jsonl", ROWS)
    sources = Initializer(*(FileInitializer(f"file://{path}") for path in (data, tiny_model)))
    client = TrainerClient()
    client.train("finetune", sources, options=[Name("job"), TrainerArgs(SETTINGS)])
    with pytest.raises(RuntimeError, match=r"no summary\.json|no volume"):
        client.get_job_summary("job")
    client.wait_for_job_status("job", polling_interval=0.2)

    metrics, report = client.get_job_metrics("job"), client.get_job_summary("job")["evaluation"]
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert report["tuned"]["loss"] == metrics[-1]["held_out_loss"]
    assert (client.download_job_results("job", tmp_path / "out") / "model/config.json").is_file()

    prompt, loss = report["answers"][0]["prompt"], f"{report['base']['loss']:.4f}"
    assert prompt.startswith("<b>Say")
    serve().open(page, "job/local/job")
    (section := page.locator(".evaluation")).wait_for()
    for shown in (cli("status", "job").stdout, cli("logs", "job").stdout, section.inner_text()):
        assert prompt in shown
        assert loss in shown

    assert "--to" in cli("export", "job", "--step", "2").stderr
    cli("export", "job", "--step", "2", "--to", f"file://{tmp_path}/second", check=True)
    summary = json.loads((tmp_path / "second/summary.json").read_bytes())
    assert summary["held_out_loss"] == metrics[1]["held_out_loss"]
    assert client.get_job_summary("job")["steps"] == 3
    over_it = cli("export", "job", "--step", "3", "--to", f"file://{tmp_path}/second")
    assert "export-replace" in over_it.stderr


def test_a_python_function_rewards_a_job_whose_page_shows_its_completions(
    tmp_path, tiny_model, page, serve
):
    def letters(completions, **_):
        return [sum(map(str.isalpha, text)) / 10 for text in completions]

    data = save_rows(tmp_path / "rows.jsonl", [{"prompt": row["instruction"]} for row in ROWS])
    sources = Initializer(*(FileInitializer(f"file://{path}") for path in (data, tiny_model)))
    settings = TrainerArgs(["max_steps=3", "dataset.held_out=1", "grpo.max_completion_length=8"])
    client = TrainerClient()
    client.train("finetune", sources, options=[Name("job"), Rewards([letters, "length"]), settings])
    client.wait_for_job_status("job", polling_interval=0.2)
    last = client.get_job_metrics("job")[-1]
    assert last["reward"] == pytest.approx(last["rewards/letters"] + last["rewards/length"])
    assert "Say" not in str(last)
    assert f"{last['held_out_reward']:.4f}" in cli("status", "job").stdout

    serve().open(page, "job/local/job")
    (samples := page.locator(".samples")).wait_for()
    assert "<b>Say" in samples.inner_text()
    assert samples.get_by_role("rowheader", name="Reward").count() == 3
    assert {"Reward", "Each reward"} <= set(page.locator(".charts").inner_text().splitlines())
