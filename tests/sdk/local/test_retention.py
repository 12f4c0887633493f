"""A local run's volume outlives the job that has the only copy of its work."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from shunter import LocalProcessBackendConfig, TrainerClient
from shunter.api.documents import read_job_files
from shunter.backends.base import Refused, Submission
from shunter.backends.local.backend import LocalBackend
from shunter.backends.local.status import plan_of_run
from shunter.backends.results import output_to
from shunter.client.deletion_guard import delete_job, only_copy, replace_job
from shunter.client.resumption import resumption, set_suspended
from tests.support.builders import runtime, step, train_job
from tests.support.commands import BIN, cli, eventually, write_yaml

WRONG_TYPES = '{"formatVersion": 1, "job": 1, "status": 1}'
WRITES = "mkdir -p /workspace/output; echo $WORD > /workspace/output/model"


def job_file(folder, script=WRITES, word="first", annotations=None, steps=()):
    job = train_job(annotations=annotations, trainer={"env": [{"name": "WORD", "value": word}]})
    node = step("node", script, [each["name"] for each in steps], claim=True)
    return write_yaml(folder, job, runtime(*steps, node))


def submission(folder, output=None, **options):
    given = read_job_files([job_file(folder, **options)])
    return Submission(given.job, given.runtimes, directory=folder, output=output)


def ended(backend):
    eventually(
        lambda: backend.get("job").status.ending and not backend.has_controller(backend.get("job"))
    )
    return backend.get("job")


def finished(backend, folder, **options):
    backend.submit(submission(folder, **options))
    return ended(backend)


def model_of(backend, job):
    return Path(backend.volume(job).results, "model").read_text().strip()


@pytest.fixture
def backend():
    return LocalBackend()


def test_the_sdk_keeps_the_only_copy_and_it_is_listed_fetched_and_pruned(backend, tmp_path):
    finished(backend, tmp_path)
    TrainerClient(LocalProcessBackendConfig()).delete_job("job")
    assert backend.list() == []
    assert cli("list").stdout.splitlines()[1].split()[:3] == ["job", "test", "Deleted"]
    cli("results", "job", tmp_path / "out", check=True)
    assert (tmp_path / "out/model").read_text() == "first\n"
    cli("cache", "prune", "--yes", "--older-than", "1", check=True)
    cli("cache", "prune", input="", check=True)
    assert len(backend.deleted_jobs()) == 1
    cli("cache", "prune", "--yes", check=True)
    assert backend.deleted_jobs() == []


@pytest.mark.parametrize(
    ("options", "discard"),
    [
        ({"script": "true"}, None),
        ({"annotations": {"shunter/keep-claim": "false"}}, None),
        ({"steps": [step("dataset-initializer", "touch /workspace/a; false", claim=True)]}, None),
        ({}, True),
    ],
)
def test_what_is_worthless_or_given_up_goes(backend, tmp_path, shunter_home, options, discard):
    assert not delete_job(backend, finished(backend, tmp_path, **options), discard)
    assert list(shunter_home.glob("*/job*")) == []


def test_a_copy_counts_only_while_it_is_there(backend, tmp_path):
    job = finished(backend, tmp_path, output=output_to(tmp_path / "out", replace=False))
    assert only_copy(backend, job) is None
    (tmp_path / "out/.shunter-results.json").write_text("{")
    assert only_copy(backend, job)
    shutil.rmtree(tmp_path / "out")
    assert delete_job(backend, job)


def test_a_copy_from_before_a_resume_is_no_copy_of_the_model(backend, tmp_path):
    script = f"mkdir -p /workspace/output; touch /workspace/output/log; test -e go && ({WRITES})"
    failed = finished(backend, tmp_path, script=script)
    cli("results", "job", tmp_path / "out", check=True)
    (tmp_path / "go").touch()
    resumption(backend, failed, [], None).start()
    job = ended(backend)
    assert job.phase == "Complete"
    assert only_copy(backend, job)


def test_a_copy_of_the_output_is_no_copy_of_what_lies_beside_it(backend, tmp_path):
    output = output_to(tmp_path / "out", replace=False)
    script = f"{WRITES}; sleep 1.5; echo weights > /workspace/model.pt"
    assert delete_job(backend, finished(backend, tmp_path, output=output, script=script))


def test_a_run_without_its_state_keeps_its_results(backend, tmp_path, shunter_home):
    finished(backend, tmp_path)
    (shunter_home / "runs/job/state.json").unlink()
    assert only_copy(backend, backend.get("job"))


def test_a_job_that_is_yet_to_fetch_a_checkpoint_follows_and_holds_it(backend, tmp_path):
    first = finished(backend, tmp_path)
    source = backend.volume(first).share_checkpoints()
    waiting = submission(tmp_path, steps=[step("dataset-initializer", "false", claim=True)])
    waiting.job.metadata.name = "later"
    backend.submit(waiting)
    eventually(lambda: backend.get("later").status.ending)
    backend.patch(backend.get("later"), {"metadata": {"annotations": source}})
    delete_job(backend, first)
    kept = backend.find("job")
    moved = backend.volume(kept).share_checkpoints()
    assert backend.get("later").body["metadata"]["annotations"] == moved != source
    with pytest.raises(Refused, match="later"):
        backend.remove_kept(kept)


def test_replace_keeps_each_earlier_result_apart(backend, tmp_path):
    finished(backend, tmp_path)
    for word in ("second", "third"):
        assert replace_job(backend, submission(tmp_path, word=word))
        ended(backend)
    delete_job(backend, backend.get("job"), discard=True)
    kept = backend.deleted_jobs()
    assert {model_of(backend, backend.find(j.reference)) for j in kept} == {"first", "second"}
    with pytest.raises(Refused, match=kept[0].reference):
        backend.find("job")


def test_a_run_on_a_kept_volume_is_planned_as_an_accepted_one():
    """An annotation that a later release refuses must not stop a run that was accepted."""
    job = train_job() | {"metadata": {"name": "job", "uid": "uid"}}
    misplaced = {"metadata": {"annotations": {"shunter/max-restarts": "3"}}}
    request = {"job": job, "runtime": runtime(step("node", claim=True))}
    request["runtime"]["spec"]["template"] |= misplaced
    assert plan_of_run(request).steps
    choice = {"name": "initializer-job", "folder": "job-uid", "created": False}
    assert plan_of_run(request | {"claim": choice}).claim.folder == "job-uid"


def test_a_later_job_of_the_same_name_does_not_overwrite_a_kept_volume(backend, tmp_path):
    keep = {"annotations": {"shunter/keep-claim": "true"}}
    delete_job(backend, finished(backend, tmp_path, **keep), discard=True)
    second = finished(backend, tmp_path, word="second", **keep)
    (first,) = backend.deleted_jobs()
    assert [model_of(backend, job) for job in (first, second)] == ["first", "second"]
    with pytest.raises(Refused, match=r"PVC .* job"):
        backend.remove_kept(first)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("state.json", ""),
        ("state.json", WRONG_TYPES),
        ("run.json", "[]"),
        ("run.json", WRONG_TYPES),
        pytest.param("state.json", "[]", marks=pytest.mark.acceptance),
        pytest.param("run.json", "", marks=pytest.mark.acceptance),
    ],
)
def test_a_damaged_run_hides_no_other_and_keeps_its_results(
    backend, tmp_path, shunter_home, name, content
):
    finished(backend, tmp_path)
    shutil.copytree(shunter_home / "runs/job", shunter_home / "runs/other")
    (shunter_home / "runs/job" / name).write_text(content)
    assert sorted(job.status.reason for job in backend.list()) == ["AllJobsCompleted", "Damaged"]
    assert delete_job(backend, backend.get("job"))
    assert model_of(backend, backend.find("job")) == "first"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_suspended_job_outlasts_its_command_and_writes_its_output(backend, tmp_path, number):
    path = job_file(tmp_path, f"test -e go || sleep 600; {WRITES}")
    command = [BIN / "shunter", "run", path, "--output", tmp_path / "out"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    eventually(lambda: backend.list() and backend.get("job").status.reason == "StepRunning")
    set_suspended(backend, "job", True)
    process.send_signal(number)
    process.wait(60)
    backend.stop("job")
    assert backend.get("job").phase == "Suspended"
    (tmp_path / "go").touch()
    TrainerClient(LocalProcessBackendConfig()).resume_job("job")
    assert ended(backend).status.resumes == 1
    assert (tmp_path / "out/model").read_text() == "first\n"


def test_a_resume_reads_a_mended_file_again_if_nothing_was_trained(backend, tmp_path):
    (tmp_path / "rows").write_text("bad")
    download = step("dataset-initializer", "cp rows /workspace/rows", claim=True)
    check = step("prepare", "grep good /workspace/rows", ["dataset-initializer"], claim=True)
    job = finished(backend, tmp_path, steps=[download, check])
    assert job.phase == "Failed"
    (tmp_path / "rows").write_text("good")
    resumption(backend, job, [], None).start()
    assert ended(backend).phase == "Complete"


def test_delete_asks_and_keep_does_not(backend, tmp_path):
    finished(backend, tmp_path, script=f"{WRITES}; false")
    assert cli("delete", "job", input="").returncode == 2
    cli("delete", "job", "--keep", check=True)
    assert json.loads(cli("status", "job", "-o", "json").stdout)["status"]["phase"] == "Deleted"
    cli("delete", "job", input="y\n", check=True)
    assert backend.deleted_jobs() == []
