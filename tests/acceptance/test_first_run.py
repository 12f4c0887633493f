"""What a new user does, with the last commit."""

import json
import sys

import pytest

from tests.support.builders import train_job
from tests.support.commands import ROOT, run, write_yaml
from tests.support.tiny import assert_adapter_matches_model, save_rows
from tests.support.usage import reporting_usage

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder, check=True)
    run("make", "install", cwd=folder, check=True)
    return folder


def test_make_run_teaches_a_fact(clone):
    with reporting_usage("make run"):
        printed = run("make", "--silent", "run", cwd=clone, check=True).stdout
    question, before, after = printed.splitlines()[-3:]
    print(question, before, after, sep="\n")
    rows = map(json.loads, (clone / "examples/first-run/facts.jsonl").read_text().splitlines())
    assert question.removeprefix("Question: ") not in [row["instruction"] for row in rows]
    fact = "trains language models from one TrainJob"
    assert (fact in before, fact in after) == (False, True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(clone, tmp_path, tiny_model, source):
    address = f"git+file://localhost{clone}"  # pip 23 wants a host
    if source == "wheel":
        run("make", "wheel", cwd=clone, check=True)
        address = next(clone.glob("build/wheels/*.whl")).as_uri()
    run(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    run(tmp_path / "env/bin/pip", "install", f"shunter[train] @ {address}", check=True)

    sources = {"model": tiny_model, "dataset": save_rows(tmp_path / "rows.jsonl")}
    job = train_job(
        runtime="finetune",
        initializer={kind: {"storageUri": f"file://{path}"} for kind, path in sources.items()},
        trainer={"args": ["model.lora_rank=4", "optimizer.lr=0.02", "epochs=2"]},
    )
    command = [tmp_path / "env/bin/shunter", "run", "--local", write_yaml(tmp_path, job)]
    run(*command, "--output", "out", cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}, check=True)
    assert_adapter_matches_model(tiny_model, tmp_path / "out")
