"""Checkpoints, attempts and the mirror, with the real loop in this process."""

import json
import logging
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from shunter.api.recovery import read_report
from shunter.api.settings import parse_settings
from shunter_steps.metrics import MetricsLog
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.recovery.checkpoints import Checkpoint, checkpoint_folders
from shunter_steps.recovery.fence import AttemptFolder, Superseded
from shunter_steps.recovery.report_file import update_report
from shunter_steps.recovery.restore import prepare_recovery
from shunter_steps.recovery.sending import send_latest
from shunter_steps.recovery.trainer import Stopped
from shunter_steps.step import StepError, explain
from shunter_steps.tensor_files import Shards
from shunter_steps.train.__main__ import train
from shunter_steps.train.world import World
from shunter_steps.trained_weights import training_summary
from shunter_steps.workspace import Workspace
from tests.support.commands import BIN, eventually, free_ports, read_metrics
from tests.support.commands import run as run_command
from tests.support.s3 import BUCKET
from tests.support.tiny import ROWS, save_model, save_rows

STEPS = ["max_steps=10", "global_batch_size=4", "optimizer.lr=1e-2", "save_every_n_steps=3"]
LORA = ["model.lora_dropout=0.2", "model.use_dora=true"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Job:
    def __init__(self, folder, model, monkeypatch, *entries, rows=ROWS):
        self.workspace, self.entries, self._patch = Workspace(folder), entries, monkeypatch
        shutil.copytree(model, self.workspace.model)
        save_rows(self.workspace.dataset / "rows.jsonl", rows)
        self.attempts = 0
        prepare_recovery(self.workspace, prepare(self.workspace, parse_settings(entries)))

    def run(self, *changes, at=None, then=None):
        """`then` happens once step `at` is in the metrics."""
        add = MetricsLog.add

        def add_then(log, line):
            add(log, line)
            return then() if line["step"] == at else None

        self._patch.setenv("SHUNTER_ATTEMPT", str(self.attempts))
        self.attempts += 1
        with self._patch.context() as patch:
            patch.setattr(MetricsLog, "add", add_then)
            settings = parse_settings([*self.entries, *changes])
            train(self.workspace, settings, World(0, 1, torch.device("cpu")))
        return self

    def crash(self, at):
        """Late enough for the checkpoint before that step to be whole."""

        def fail():
            eventually(lambda: not any(self.workspace.checkpoints.glob("*/*/step-*")))
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.run(at=at, then=fail)
        return self

    @property
    def losses(self):
        return read_metrics(self.workspace.output)

    @property
    def checkpoints(self):
        return [Checkpoint.open(f).step for f in checkpoint_folders(self.workspace.checkpoints)]

    @property
    def summary(self):
        return training_summary(self.workspace.trained)

    @property
    def weights(self):
        shards = Shards(self.workspace.trained)
        return shards.read_many(list(shards.shapes))


@pytest.fixture
def job(tmp_path, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("shunter"), "propagate", True)
    made = []

    def make(*entries, model=tiny_model, **options):
        made.append(tmp_path / str(len(made)))
        return Job(made[-1], model, monkeypatch, *(entries or STEPS), **options)

    return make


@pytest.mark.parametrize("method", [[], LORA, [*LORA, "model.quantize_base=true"]], ids=str)
def test_a_restart_gives_the_unbroken_run_bit_for_bit(job, method):
    entries = [*STEPS, "dataset.held_out=2", *method]
    unbroken, broken = job(*entries).run(), job(*entries).crash(at=2).crash(at=5).crash(at=8).run()
    assert broken.losses == unbroken.losses
    assert read_metrics(broken.workspace.output, "step") == list(range(1, 11))
    torch.testing.assert_close(broken.weights, unbroken.weights, rtol=0, atol=0)
    same = ("tokens_seen", "first_loss", "held_out_loss", "held_out_loss_before")
    assert [broken.summary[key] for key in same] == [unbroken.summary[key] for key in same]
    assert broken.checkpoints == [9, 6]


def test_sigterm_saves_the_step_that_it_came_in(job):
    run = job()
    with pytest.raises(Stopped, match="saved step 5"):
        run.run(at=5, then=lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert run.checkpoints == [5, 3]
    assert run.run().losses == job().run().losses


def test_by_default_it_saves_on_a_timer(job):
    quick = job("max_steps=3", "save_every_n_seconds=1")
    assert quick.run(at=2, then=lambda: time.sleep(1)).checkpoints[0] == 2
    assert job("max_steps=3").run().checkpoints == []


@pytest.mark.parametrize("name", ["rank-00000-000.safetensors", "checkpoint.json", "metrics.jsonl"])
def test_a_truncated_checkpoint_is_passed_over(job, caplog, name):
    run = job().crash(at=8)
    os.truncate(checkpoint_folders(run.workspace.checkpoints)[0] / name, 20)
    assert run.run().losses == job().run().losses
    assert "passing over the checkpoint step-000000006" in caplog.text


def test_a_checkpoint_that_a_power_cut_left_blank_is_passed_over(job, caplog):
    run = job().crash(at=8)
    file = checkpoint_folders(run.workspace.checkpoints)[0] / "rank-00000-000.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert run.run().losses == job().run().losses
    assert "is not as it was written" in caplog.text


def test_a_job_that_failed_before_its_first_checkpoint_is_resumed_from_the_start(job, monkeypatch):
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{job().workspace.checkpoints}")
    assert len(job().run().losses) == 10


def test_a_stall_is_not_put_down_to_the_neighbours_that_it_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_REPORT", str(path := tmp_path / "report"))
    causes = []
    for rank, trouble in enumerate(["echo", "stalled", "stopped", "error", "error", "killed"]):
        update_report(trouble=trouble, rank=rank)
        causes.append(read_report(path.read_text()).rank)
    assert causes == [0, 1, 1, 3, 3, 3]


def test_a_save_that_fails_leaves_the_last_good_checkpoint(job, caplog):
    run, limits = job().crash(at=5), resource.getrlimit(resource.RLIMIT_FSIZE)

    def restrict():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))

    try:
        run.run(at=5, then=restrict)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not save step 6" in caplog.text
    assert (run.checkpoints, run.summary["steps"]) == ([3], 10)
    assert not list(run.workspace.checkpoints.glob("attempts/*/step-*"))


@pytest.mark.acceptance
def test_a_disk_that_really_fills_up(job, tmp_path):
    made, small = job(), tmp_path / "small"
    small.mkdir()
    # In a namespace of its own, a file system with room for one checkpoint and the results.
    script = """mount -t tmpfs -o size=800k tmpfs "$0" && cp -r "$1"/. "$0" && to=$1 && shift
        "$@"; code=$?; cp -r "$0"/. "$to"; exit $code"""
    trainer = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "-m",
        "shunter_steps.train",
    ]
    private = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        small,
        made.workspace.root,
    ]
    done = run_command(*private, *trainer, *STEPS, env={"SHUNTER_WORKSPACE": small}, check=True)
    assert "could not save step 6: the volume is full" in done.stdout
    assert (made.checkpoints, made.summary["steps"]) == ([3], 10)
    assert made.run().losses == job().run().losses


def test_an_attempt_that_was_given_up_can_neither_publish_nor_prune(job):
    run = job().crash(at=8)
    root = run.workspace.checkpoints
    old = AttemptFolder(root, 0)
    (staged := old.path / "step-000000009").mkdir()
    AttemptFolder(root, 2).take_over()
    for act in (
        lambda: old.publish(staged, root / staged.name),
        lambda: old.publish(staged, root / "step-000000006"),
        lambda: old.discard(root / "step-000000003"),
        lambda: MetricsLog(run.workspace, old.path, 10, None, False),
        lambda: staged.mkdir(parents=True, exist_ok=True),
    ):
        with pytest.raises(NotADirectoryError):
            act()
    with pytest.raises(Superseded):  # it was frozen before it began
        run.run()
    assert (run.checkpoints, len(run.losses)) == ([6, 3], 8)


def test_an_attempt_ends_at_its_next_save_once_a_later_one_has_begun(job):
    run = job()
    with pytest.raises(Superseded):
        run.run(at=2, then=AttemptFolder(run.workspace.checkpoints, 1).take_over)
    assert run.checkpoints == []


@pytest.fixture(params=["s3", "file"])
def address(request, tmp_path, monkeypatch):
    monkeypatch.setenv("DOWNLOAD_RETRIES", "0")
    if request.param == "file":
        return f"file://{tmp_path}/mirror"
    for name, value in request.getfixturevalue("s3").env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{tmp_path.name}"


def mirrored(job, address, monkeypatch, *crashes):
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", address)
    run = job()
    for step in crashes:
        assert send_latest(run.crash(at=step).workspace)
    return run


def test_a_new_job_goes_on_from_the_mirror_with_the_whole_history(job, address, monkeypatch):
    expected = job().run().losses
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", address)
    first = job()
    (first.workspace.compile_cache / "a").mkdir(parents=True)
    (first.workspace.compile_cache / "a/graph.neff").write_text("compiled")
    for step in (4, 7, 10):
        assert send_latest(first.crash(at=step).workspace)
    with pytest.raises(StepError, match="holds checkpoints already; to go on from them"):
        job()

    monkeypatch.setenv("SHUNTER_RESUME_FROM", address)
    second = job()
    assert second.checkpoints == [9]
    assert (second.workspace.compile_cache / "a/graph.neff").read_text() == "compiled"
    assert not send_latest(first.workspace)  # the address is now the second job's
    assert second.run().losses == expected


def test_the_mirror_keeps_the_last_few_and_survives_an_outage(job, s3, monkeypatch, caplog):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    run = mirrored(job, f"s3://{BUCKET}/outage", monkeypatch, 4, 7)
    before = s3.read_folder("outage")
    monkeypatch.setenv("ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert not send_latest(run.run().workspace)
    assert (s3.read_folder("outage"), run.checkpoints) == (before, [9, 6])
    monkeypatch.setenv("ENDPOINT", s3.endpoint)
    assert send_latest(run.workspace)
    files = s3.read_folder("outage")
    assert {name[:14] for name in files if "/" in name} == {"step-000000006", "step-000000009"}
    assert files["metrics.jsonl"] == run.workspace.metrics.read_bytes()


def test_a_mirror_can_be_added_to_a_run_that_has_begun(job, tmp_path, monkeypatch, caplog):
    first, second = job().crash(at=4), job().crash(at=7)
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", f"file://{tmp_path}/mirror")
    assert (send_latest(first.workspace), send_latest(second.workspace)) == (True, False)
    assert [path.name[:14] for path in tmp_path.glob("mirror/step-*")] == ["step-000000003"]
    assert "holds checkpoints already" in caplog.text


def test_a_half_sent_checkpoint_is_passed_over(job, tmp_path, monkeypatch, caplog):
    mirrored(job, f"file://{tmp_path}/mirror", monkeypatch, 4, 7)
    next(tmp_path.glob("mirror/step-*6-*/*.safetensors")).unlink()
    monkeypatch.delenv("SHUNTER_CHECKPOINTS_TO")
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{tmp_path}/mirror")
    assert job().checkpoints == [3]
    assert "passing over" in caplog.text


def test_another_runs_checkpoint_is_refused_with_what_differs(job, tmp_path, monkeypatch):
    first = job().crash(at=4)
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{first.workspace.checkpoints}")
    deeper = save_model(tmp_path / "deeper", num_hidden_layers=3)
    wilder = save_model(tmp_path / "wilder", initializer_range=0.3)
    for entries, options, difference in (
        ([], {"model": deeper}, "the model's layers is 2 there and 3 here"),
        ([], {"model": wilder}, "the first weights' digest is"),
        ([], {"rows": ROWS[1:]}, "the data's examples is 11 there and 10 here"),
        ([], {"rows": ROWS[::-1]}, "the data's digest is"),
        (["seed=1"], {}, "seed is 0 there and 1 here"),
        (LORA, {}, "method is full there and dora here"),
    ):
        with pytest.raises(StepError, match=difference):
            job(*STEPS, *entries, **options)
    assert len(job(*STEPS, "optimizer.lr=1e-3", "max_steps=12").run().losses) == 12
    with pytest.raises(StepError, match="of step 3, and the run has 2; raise max_steps"):
        job(*STEPS, "max_steps=2").run()
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{tmp_path}/nothing")
    with pytest.raises(StepError, match="holds no whole checkpoint"):
        job()


def test_a_new_job_on_an_old_claim_starts_afresh_and_destroys_nothing(job):
    run = job().crash(at=4).crash(at=7)
    prepare_recovery(run.workspace, prepare(run.workspace, parse_settings(STEPS)))
    assert (run.checkpoints, len(list(run.workspace.root.glob("earlier-*/step-*")))) == ([], 2)
    run.attempts = 0
    assert run.run().summary["lost_steps"] == 0


def test_a_newer_format_is_refused_and_kept(job):
    run = job().crash(at=4)
    record = checkpoint_folders(run.workspace.checkpoints)[0] / "checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(StepError, match="from a newer Shunter"):
        run.run()
    assert record.exists()


def test_running_out_of_memory_or_disk_is_explained():
    with pytest.raises(RuntimeError) as host:
        torch.empty(2**60, dtype=torch.uint8)
    assert explain(host.value).startswith("the host ran out of memory; lower batch_size")
    device = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
    assert "(CUDA out of memory. Tried to allocate 2.00 GiB); lower batch_size" in explain(device)
    with pytest.raises((OSError, RuntimeError)) as disk, Path("/dev/full").open("wb") as file:
        torch.save(torch.zeros(100_000), file)
    assert "raise shunter/storage-size" in explain(disk.value)
