"""From a Secret, through the plan, to a step's log and termination report."""

import json
import sys

from shunter.api.redaction import HIDDEN, secret_values
from shunter.backends.local.containers import container_variables
from shunter.backends.local.run_directory import RunDirectory
from tests.support.builders import container_of, planned, runtime, step, train_job
from tests.support.commands import run

SECRETS = {
    "one": {"key": "first-value"},
    "two": {"DATABASE": "second-value", "OWNER": "shunter"},
    "three": {"LOGIN": "third-value\n  on two lines"},
}
GIVEN = {
    "env": [
        {"name": "GREETING", "valueFrom": {"secretKeyRef": {"name": "one", "key": "key"}}},
        {"name": "COLOUR", "value": "no-secret"},
    ],
    "envFrom": [{"secretRef": {"name": "two"}}, {"secretRef": {"name": "three"}, "prefix": "MY_"}],
}
STEP = """
import logging, os, warnings
from shunter_steps.trainer.process import reporting_failure
from shunter_steps.core.step import start_step

library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
start_step(None)
text = " ".join(os.environ[name] for name in ("GREETING", "DATABASE", "MY_LOGIN", "COLOUR"))
library.warning("%s", text)
warnings.warn(text)
with reporting_failure():
    raise ValueError(text)
"""


def variables_of(plan, name, home):
    for secret, keys in SECRETS.items():
        (home / "secrets" / secret).mkdir(parents=True, exist_ok=True)
        for key, value in keys.items():
            (home / "secrets" / secret / key).write_text(value)
    return container_variables(RunDirectory(home / "runs/job"), {}, container_of(plan, name))


def test_a_step_masks_what_comes_from_a_secret_under_any_name(tmp_path):
    container = GIVEN | {"command": ["python", "-m", "shunter_steps.example"]}
    plan = planned(train_job(), runtime(step("node", container=container)))
    env = variables_of(plan, "node", tmp_path) | {"SHUNTER_REPORT": tmp_path / "report"}
    done = run(sys.executable, "-c", STEP, env=env)
    masked = f"{HIDDEN} {HIDDEN} {HIDDEN} no-secret"
    assert done.stdout.splitlines()[-1] == f"shunter: error: ValueError: {masked}"
    assert done.stderr.count(masked) == 2
    assert "-value" not in done.output
    assert json.loads((tmp_path / "report").read_text())["message"] == f"ValueError: {masked}"


def test_each_shipped_step_is_told_of_its_secrets(tmp_path):
    job = train_job(
        runtime="finetune",
        annotations={"shunter/export-to": "s3://bucket/a", "shunter/credentials": "three"},
        trainer={"env": GIVEN["env"]},
        initializer={"dataset": {"storageUri": "s3://bucket/b", "secretRef": {"name": "two"}}},
    )
    plan = planned(job)
    for name, expected in {
        "dataset-initializer": {"second-value"},
        "prepare": {"first-value", SECRETS["three"]["LOGIN"]},
        "node": {"first-value"},
        "exporter": {"first-value", SECRETS["three"]["LOGIN"]},
    }.items():
        known = set(secret_values(variables_of(plan, name, tmp_path)))
        assert expected <= known, name
        assert "no-secret" not in known


def test_a_jobs_own_program_gets_no_copies():
    plan = planned(train_job(), runtime(step("node", container=GIVEN)))
    assert "SHUNTER_SECRET_" not in json.dumps(container_of(plan, "node"))
