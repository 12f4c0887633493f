"""What a new user does, with the last commit."""

import json
import re

import pytest

from tests.support.commands import ROOT, run
from tests.support.usage import reporting_usage

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, directory, check=True)
    run("make", "install", cwd=directory, check=True)
    return directory


def test_make_run_teaches_a_fact_and_prints_no_warning(clone):
    with reporting_usage("make run"):
        done = run("make", "--silent", "run", cwd=clone, check=True)
    assert done.stderr == ""
    assert re.findall(r"(?i).*(?:warn|deprecat|site-packages|torchao).*", done.stdout) == []
    question, before, after = done.stdout.splitlines()[-3:]
    print(question, before, after, sep="\n")
    rows = map(json.loads, (clone / "examples/first-run/facts.jsonl").read_text().splitlines())
    assert question.removeprefix("Question: ") not in [row["instruction"] for row in rows]
    fact = "trains language models from one TrainJob"
    assert (fact in before, fact in after) == (False, True)
