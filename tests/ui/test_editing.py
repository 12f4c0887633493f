"""Credentials stay on the server while a job is edited."""

import pytest

from shunter.api.annotations import EXPORT_REPLACE, EXPORT_TO
from shunter.api.errors import InvalidInput
from shunter.backends.base import StoredJob
from shunter.backends.local.backend import LocalBackend
from shunter.ui.run_again import editable, edited
from tests.support.builders import train_job

ENV = [{"name": "HF_TOKEN", "value": "first-secret"}, {"name": "DB_PASSWORD", "value": "pin"}]
ARGS = ["token=first-secret", "a=https://me:one@host", "a=https://me:two@host"]
MODEL = {"env": [{"name": "HF_TOKEN", "value": "second-secret"}]}
JOB = StoredJob(train_job(trainer={"env": ENV, "args": ARGS}, initializer={"model": MODEL}))


@pytest.fixture
def text():
    return editable(LocalBackend(), JOB)["text"]


def test_each_credential_returns_to_its_own_field(text):
    assert not any(secret in text for secret in ("-secret", "pin", "me:one", "me:two"))
    more = text.replace("    env:\n", "    env:\n    - {name: NEW, value: x}\n", 1)
    spec = edited(JOB, "again", more)["spec"]
    assert spec["trainer"] == {"env": [{"name": "NEW", "value": "x"}, *ENV], "args": ARGS}
    assert spec["initializer"] == {"model": MODEL}


def test_leave_to_replace_an_export_is_not_passed_on():
    first = StoredJob(train_job(annotations={EXPORT_TO: "s3://a/b", EXPORT_REPLACE: "true"}))
    second = edited(first, "again", editable(LocalBackend(), first)["text"])
    assert second["metadata"]["annotations"] == {EXPORT_TO: "s3://a/b"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("DB_PASSWORD", "PLAIN", "spec.trainer.env.PLAIN.value: has changed"),
        ("@host", "@elsewhere", "spec.trainer.args: has changed"),
        ("spec:", "spec: [", "not valid YAML"),
        ("spec:", "metadata: 3\nspec:", "must be one YAML mapping"),
    ],
)
def test_an_edit_that_cannot_be_used_is_refused(text, old, new, message):
    with pytest.raises(InvalidInput, match=message):
        edited(JOB, "again", text.replace(old, new))
