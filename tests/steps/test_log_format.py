import json
import sys

from shunter.protocol.logs import Progress, message_of, parse_progress
from tests.support.builders import runtime, step, train_job
from tests.support.commands import run, shunter, write_yaml

STEP = """
import os, warnings
from shunter_steps.core.step import ProgressLog, run_step

def work():
    ProgressLog(3, "steps").report(3, "loss 1.5")
    warnings.warn("a library's warning")
    raise ValueError(f'the "key" {os.environ["MY_TOKEN"]} is\\\\odd')

run_step(work)
"""


def test_json_lines_give_the_same_progress_and_diagnosis(tmp_path):
    variables = {"SHUNTER_LOG_FORMAT": "json", "MY_TOKEN": 'hun"ter2'}
    trainer = {
        "command": ["python", "-c", STEP],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    done = shunter("run", write_yaml(tmp_path, train_job(trainer=trainer), runtime(step("node"))))
    assert "node: [####################] 3/3 steps, loss 1.5\n" in done.stdout
    assert 'node failed: ValueError: the "key" <hidden> is\\odd' in done.stderr
    assert "shunter_log" not in done.output

    log = shunter("logs", "job").stdout.splitlines()
    lines = list(map(json.loads, log))
    assert [line["level"] for line in lines] == ["info", "warning", "error", "error"]
    assert lines[0]["progress"] == {"done": 3, "total": 3, "unit": "steps"}
    assert parse_progress(f"[default0]:{log[0]}") == Progress(3, 3, "steps", "loss 1.5")
    assert lines[2]["message"].startswith("Traceback")
    assert "ter2" not in "".join(log)


def test_other_json_is_left_as_it_is():
    lines = ['{"message": "theirs"}', '{"shunter_log": 1, "message": "cut sh', '{"shunter_log": 1}']
    assert list(map(message_of, lines)) == lines


def test_an_unknown_format_is_refused():
    done = run(sys.executable, "-c", STEP, env={"SHUNTER_LOG_FORMAT": "xml"})
    assert done.returncode == 1
    assert 'SHUNTER_LOG_FORMAT: is "xml"' in done.stdout
