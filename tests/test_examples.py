"""two-nodes.yaml runs in tests/cluster, and first-run whole in tests/acceptance."""

import shutil

from tests.support.commands import BIN, ROOT, read_metrics, run, shunter


def test_the_first_run_with_the_real_model_for_two_steps(tmp_path):
    example = shutil.copytree(ROOT / "examples/first-run", tmp_path / "example")
    with (example / "trainjob.yaml").open("a") as file:
        file.write("      - max_steps=2\n")
    shunter("run", example / "trainjob.yaml", "--output", tmp_path / "out", check=True)
    assert len(read_metrics(tmp_path / "out")) == 2
    answers = run(BIN / "python", example / "ask.py", tmp_path / "out", check=True).stdout
    assert [line.split()[0] for line in answers.splitlines()] == ["Question:", "Before:", "After:"]


def test_the_function():
    lines = run(BIN / "python", ROOT / "examples/function.py", check=True).stdout.splitlines()
    assert ("total 21" in lines, lines[-1]) == (True, "Complete")
