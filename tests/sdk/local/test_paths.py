"""A mount's directory may have any name on this machine."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from shunter.backends.local.containers import plain_path, rewrite_paths
from shunter.backends.local.programs import ContainerTranslator
from shunter.backends.local.run_directory import RunDirectory
from tests.support.builders import job_of, planned, runtime, step, train_job
from tests.support.commands import cli, write_yaml

ODD = """my "home's" $$x $(USER) `id`; é*"""
SCRIPT = """set -e
mkdir /workspace/output
echo bare >>/workspace/output/lines
echo double >>"/workspace/output/lines"
echo single >>'/workspace/output/lines'
echo variable >>$OUT/lines
echo default >>${UNSET:-/workspace/output}/lines
sh -c "echo nested >>/workspace/output/lines"
python -c "open('/workspace/output/lines', 'a').write('python\\n')"
find /workspace -name lines | wc -l | tr -d ' ' >>/workspace/output/lines
echo "$GREETING" >&2
test -e go-on
"""


@pytest.fixture(autouse=True)
def _own_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_a_script_may_quote_its_paths_in_any_way(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_HOME", str(home := tmp_path / ODD))
    (home / "secrets/words").mkdir(parents=True)
    (home / "secrets/words/first").write_text("open-sesame")
    env = [
        {"name": "OUT", "value": "/workspace/output"},
        {"name": "GREETING", "valueFrom": {"secretKeyRef": {"name": "words", "key": "first"}}},
    ]
    node = step("node", SCRIPT, claim=True, container={"env": env})
    assert cli("run", "--local", write_yaml(tmp_path, train_job(), runtime(node))).returncode
    (lines,) = home.rglob("lines")
    ways = ["bare", "double", "single", "variable", "default", "nested", "python", "1"]
    assert lines.read_text().split() == ways
    assert "open-sesame" not in (home / "runs/job/state.json").read_text()


def test_shunters_own_steps_get_the_real_path(tmp_path):
    command = ["python", "-m", "shunter_steps.example", "/workspace/a"]
    plan = planned(train_job(), runtime(step("node", claim=True, container={"command": command})))
    job, run = job_of(plan, "node"), RunDirectory(tmp_path / ODD / "runs/job")
    template = job["spec"]["template"]
    labels = template["metadata"]["labels"] | {"batch.kubernetes.io/job-completion-index": "0"}
    metadata = {"name": "pod", "labels": labels}
    program = ContainerTranslator(run, tmp_path, 1).program(
        job, metadata, template["spec"]["containers"][0]
    )
    assert Path(program.command[-1]) == run.volume(plan.claim.name) / "a"


def test_a_plain_path_is_the_same_again_after_its_link_was_cleaned_away(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    (folder / "file").touch()
    Path(first := plain_path(folder)).unlink()
    assert plain_path(folder) == first
    assert subprocess.check_output(["sh", "-c", f"find {first} -type f"]).endswith(b"/file\n")
    assert plain_path(tmp_path / "ab") == str(tmp_path / "ab")


def test_links_go_nowhere_that_others_may_write(tmp_path):
    Path(plain_path(tmp_path / "a b")).parent.chmod(0o777)
    with pytest.raises(PermissionError):
        plain_path(tmp_path / "a b")


def test_a_mount_whose_own_path_has_a_space():
    text = r"ls /my\ data/a '/my data/b'"
    assert rewrite_paths(text, {"/my data": "/here"}) == "ls /here/a '/here/b'"
