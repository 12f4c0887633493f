"""Checkpoints, attempts and the mirror, with the real loop in this process."""

import json
import logging
import os
import re
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shunter.protocol.termination import read_report
from shunter.training.objectives import parse_settings
from shunter_steps.checkpoint.checkpoints import IN_TRANSIT, checkpoint_directories, checkpoint_name
from shunter_steps.checkpoint.fingerprint import differences
from shunter_steps.checkpoint.manager import CheckpointManager
from shunter_steps.checkpoint.mirror import send_latest
from shunter_steps.checkpoint.restore import prepare_recovery
from shunter_steps.checkpoint.saved_state import BlockWriter
from shunter_steps.checkpoint.write_speed import wait_for_writes
from shunter_steps.core.fence import AttemptDirectory, Superseded
from shunter_steps.core.report_file import update_report
from shunter_steps.core.step import StepError, explain
from shunter_steps.models.world import World
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.telemetry.metrics import MetricsLog
from shunter_steps.trainer.process import Stopped
from shunter_steps.trainer.session import TrainingSession
from tests.support.commands import BIN, ROOT, eventually, free_ports, read_metrics
from tests.support.commands import run as run_command
from tests.support.loop_job import LORA, STEPS, mirrored
from tests.support.s3 import BUCKET
from tests.support.tiny import ROWS, save_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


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
    quick = job("max_steps=3", "save_every_n_seconds=1", "save_last=false")
    assert quick.run(at=2, then=lambda: time.sleep(1)).checkpoints[0] == 2
    assert job("max_steps=3", "save_last=false").run().checkpoints == []


def test_the_default_timer_follows_the_measured_cost_which_a_restart_keeps(job, monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(
        "shunter_steps.trainer.session.time", SimpleNamespace(monotonic=lambda: clock.now)
    )

    def passing(seconds):
        return lambda: setattr(clock, "now", clock.now + seconds)

    # On this clock a save takes no time. One that has not been measured is taken to need 0.5 s.
    entries = ["max_steps=3", "save_last=false"]
    assert job(*entries).run(at=2, then=passing(20)).checkpoints == []
    run = job(*entries).run("max_steps=2", "save_every_n_steps=1")
    assert run.run("max_steps=5", at=4, then=passing(20)).checkpoints[0] == 4


def test_the_timer_starts_when_a_save_ends_and_a_slow_save_warns(job, monkeypatch, caplog):
    clock, publish = SimpleNamespace(now=1.0), TrainingSession._publish
    fake = SimpleNamespace(monotonic=lambda: clock.now)
    monkeypatch.setattr("shunter_steps.trainer.session.time", fake)

    def pass_eleven_minutes():
        clock.now += 660

    def publish_slowly(attempt, step):
        pass_eleven_minutes()
        eventually(lambda: len(run.losses) >= 5)  # steps go by while it is under way
        publish(attempt, step)

    monkeypatch.setattr(TrainingSession, "_publish", publish_slowly)
    run = job("max_steps=30", "global_batch_size=1", "keep_last_n_checkpoints=9", "save_last=false")
    assert run.run(at=2, then=pass_eleven_minutes).checkpoints == [2]
    assert "took 660 s, and a pod has 300 s after SIGTERM" in caplog.text


@pytest.mark.parametrize("is_writing", [True, False])
def test_waiting_for_a_background_save_is_a_stall_only_if_nothing_is_written(
    tmp_path, monkeypatch, is_writing
):
    beats = []
    monkeypatch.setattr(heartbeat, "beat", lambda: beats.append(1))

    def write():
        (tmp_path / "step-1").mkdir()
        for number in range(20):
            (tmp_path / "step-1" / str(number)).write_text("x" * is_writing)
            time.sleep(0.01)
        eventually(lambda: beats or not is_writing)

    with ThreadPoolExecutor(1) as thread:
        wait_for_writes(thread.submit(write), tmp_path, poll_seconds=0.01)
    assert bool(beats) == is_writing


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
    old = AttemptDirectory(root, 0)
    (staged := old.path / "step-000000009").mkdir()
    AttemptDirectory(root, 2).take_over()
    for act in (
        lambda: old.publish(staged, root / staged.name),
        lambda: old.publish(staged, root / "step-000000006"),
        lambda: old.discard(root / "step-000000003"),
        lambda: old.move_into(root / "step-000000003", "damaged"),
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
        run.run(at=2, then=AttemptDirectory(run.workspace.checkpoints, 1).take_over)
    assert run.checkpoints == []


def test_a_new_job_goes_on_from_the_mirror_with_the_whole_history(job, address, monkeypatch):
    expected = job().run().losses
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", address)
    first = job()
    (first.workspace.compile_cache / "a").mkdir(parents=True)
    (first.workspace.compile_cache / "a/graph.neff").write_text("compiled")
    for step in (4, 7, 10):
        assert send_latest(first.crash(at=step).workspace)
    with pytest.raises(StepError, match="shunter/resume-from"):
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


def test_another_runs_checkpoint_is_refused_with_what_differs(job, tmp_path, monkeypatch):
    first = job().crash(at=4)
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{first.workspace.checkpoints}")
    deeper = save_model(tmp_path / "deeper", num_hidden_layers=3)
    wilder = save_model(tmp_path / "wilder", initializer_range=0.3)
    for entries, options, difference in (
        ([], {"model": deeper}, "model.layers was 2 and is now 3"),
        ([], {"model": wilder}, "base_weights.digest"),
        ([], {"rows": ROWS[1:]}, "data.examples was 11"),
        ([], {"rows": ROWS[::-1]}, "data.digest"),
        (["seed=1"], {}, "seed was 0"),
        (LORA, {}, "method was full"),
    ):
        with pytest.raises(StepError, match=difference):
            job(*STEPS, *entries, **options)
    assert len(job(*STEPS, "optimizer.lr=1e-3", "max_steps=12").run().losses) == 12
    with pytest.raises(StepError, match=r"step 3, .* 2; raise max_steps"):
        job(*STEPS, "max_steps=2")
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{tmp_path}/nothing")
    with pytest.raises(StepError, match="holds no complete checkpoint"):
        job()


def test_one_changed_row_among_thousands_is_another_dataset(job, monkeypatch):
    rows = [{"instruction": "a", "output": "b"}] * 4000
    monkeypatch.setenv(
        "SHUNTER_RESUME_FROM", f"file://{job(rows=rows).crash(at=4).workspace.checkpoints}"
    )
    with pytest.raises(StepError, match=r"data\.checksum"):
        job(rows=[rows[0], {"instruction": "a", "output": "c"}, *rows[2:]])


def test_a_key_that_only_one_fingerprint_has_is_a_difference():
    assert differences({"seed": 0}, {"seed": 0, "base_weights.digest": "ab"})
    assert differences({"seed": 0, "model.layers": 2}, {"seed": 0})
    assert not differences({"seed": 0}, {"seed": 0, "data.checksum": "ab"})  # 0.1.0 has none


def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(job):
    run = job("max_steps=5", "optimizer.lr=1e30", "save_every_n_steps=1")
    with pytest.raises(StepError, match=r"optimizer\.lr"):
        run.run()
    assert run.checkpoints[0] == len(run.losses) < 5


def test_without_host_memory_for_a_copy_it_saves_file_by_file_and_says_so(job, monkeypatch, caplog):
    expected, run = job().run().losses, job()
    assert "Warning" not in caplog.text
    monkeypatch.setattr("shunter_steps.checkpoint.saved_state.BYTES_PER_FILE", 30_000)
    monkeypatch.setenv("SHUNTER_TRAINER", json.dumps({"memory": 3 * 2**28}))
    run.crash(at=8)
    assert caplog.text.count("training will wait for each save") == 1
    assert len(list(run.workspace.checkpoints.glob("step-*6/*.safetensors"))) > 3
    assert run.run().losses == expected


def test_the_limit_that_the_warning_names_is_the_least_for_a_background_save(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("shunter"), "propagate", True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def saves_in_background(gib):
        monkeypatch.setenv("SHUNTER_TRAINER", json.dumps({"memory": gib * 2**30}))
        writer = BlockWriter(World(0, 1, torch.device("cpu")))
        return writer.save(tmp_path, {"weight:w@0": torch.ones(8)}) is not None

    assert not saves_in_background(1)
    least = int(re.search(r"a memory limit of (\d+)\.0 GiB, not 1\.0 GiB", caplog.text)[1])
    assert saves_in_background(least)
    assert not saves_in_background(least - 1)


@pytest.fixture
def first_job(job, tmp_path, monkeypatch):
    """One URI is in both annotations, and has a checkpoint of the last step."""
    for variable in ("SHUNTER_CHECKPOINTS_TO", "SHUNTER_RESUME_FROM"):
        monkeypatch.setenv(variable, f"file://{tmp_path}/mirror")
    first = job(*STEPS, "max_steps=6").run()
    assert send_latest(first.workspace)
    return first


@pytest.mark.parametrize("change", ["optimizer.lr=1e-3", "lr_scheduler.type=linear", "dtype=bf16"])
def test_prepare_refuses_other_settings_that_would_train_no_step(job, first_job, change):
    with pytest.raises(StepError, match=f"no step.*{change.partition('=')[0]} was"):
        job(*STEPS, "max_steps=6", change)
    assert send_latest(first_job.workspace)  # the mirror is still the first job's


def test_the_same_job_submitted_again_delivers_the_same(job, first_job):
    again = job(*STEPS, "max_steps=6", "keep_last_n_checkpoints=3", "batch_size=2").run()
    torch.testing.assert_close(again.weights, first_job.weights, rtol=0, atol=0)
    assert "settings_history" not in again.summary | first_job.summary


def test_the_summary_says_which_steps_ran_under_which_settings(job, first_job):
    second = job(*STEPS, "optimizer.lr=1e-3").crash(at=10).run()
    assert second.summary["settings_history"] == [
        {"first_step": 1, "last_step": 6, "settings": {"optimizer.lr": 1e-2, "steps": 6}},
        {"first_step": 7, "last_step": 10, "settings": {"optimizer.lr": 1e-3, "steps": 10}},
    ]


def test_a_mirror_of_the_same_job_under_other_settings_is_not_taken_over(
    job, tmp_path, monkeypatch
):
    same, other = job().crash(at=7), job(*STEPS, "optimizer.lr=1e-3").crash(at=7)
    mirrored(job, f"file://{tmp_path}/mirror", monkeypatch, 4)
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{other.workspace.checkpoints}")
    with pytest.raises(StepError, match="holds checkpoints already"):
        job()
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{same.workspace.checkpoints}")
    assert job().checkpoints == [6]


def test_a_run_that_is_ended_at_a_checkpoint_evaluates_those_weights(job, monkeypatch):
    entries = [*STEPS, "dataset.held_out=2", "run_val_every_n_steps=2"]
    first = job(*entries).crash(at=4)
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{first.workspace.checkpoints}")
    ended = job(*entries, "max_steps=3").run().summary
    assert ended["settings_history"] == [
        {"first_step": 1, "last_step": 3, "settings": {"steps": 10}}
    ]
    monkeypatch.delenv("SHUNTER_RESUME_FROM")
    each_step = job(*entries, "run_val_every_n_steps=1").crash(at=4).workspace.output
    assert ended["held_out_loss"] == read_metrics(each_step, "held_out_loss")[2]


def test_the_report_has_the_first_and_last_held_out_loss(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHUNTER_REPORT", str(path := tmp_path / "report"))
    run = job(*STEPS, "dataset.held_out=2", "optimizer.lr=3").crash(at=5).run()
    losses = [run.summary["held_out_loss_before"], run.summary["held_out_loss"]]
    report = read_report(path.read_text())
    assert [report.first_held_out_loss, report.last_held_out_loss] == losses == sorted(losses)
    assert f"got worse, from {losses[0]:.4f} to {losses[1]:.4f}" in caplog.text

    path.unlink()  # the pod vanishes, and the next one finds the training finished
    env = {"SHUNTER_WORKSPACE": run.workspace.root, "SHUNTER_ATTEMPT": 2}
    start = (
        "from shunter_steps.trainer.process import *; start_trainer(Workspace.from_environment())"
    )
    run_command(BIN / "python", "-c", start, env=env, check=True)
    report = read_report(path.read_text())
    assert [report.first_held_out_loss, report.last_held_out_loss] == losses
    assert (report.step, report.checkpoint) == (10, 9)


def test_a_last_held_out_loss_that_is_not_finite_is_left_out(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHUNTER_REPORT", str(path := tmp_path / "report"))
    run = job(
        "max_steps=1", "dataset.held_out=2", "optimizer.lr=1e30", "optimizer.weight_decay=1e30"
    ).run()
    report = read_report(path.read_text())
    assert report.first_held_out_loss == run.summary["held_out_loss_before"] > 0
    assert report.last_held_out_loss is run.summary["held_out_loss"] is None
    assert "got worse" in caplog.text


def test_a_new_job_on_an_old_claim_starts_afresh_and_destroys_nothing(job):
    run = job().crash(at=4).crash(at=7)
    prepare_recovery(run.workspace, prepare(run.workspace, parse_settings(STEPS)))
    assert (run.checkpoints, len(list(run.workspace.root.glob("earlier-*/step-*")))) == ([], 2)
    run.attempts = 0
    assert run.run().summary["lost_steps"] == 0
    prepare_recovery(run.workspace, prepare(run.workspace, parse_settings(STEPS)))
    assert len(list(run.workspace.root.glob("earlier-*/trained/training.json"))) == 1


def test_a_newer_format_is_refused_and_kept(job):
    run = job().crash(at=4)
    record = checkpoint_directories(run.workspace.checkpoints)[0] / "checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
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


@pytest.mark.parametrize("objective", ["sft", "pretrain"])
def test_a_finished_run_that_gets_more_steps_equals_a_longer_one(job, monkeypatch, objective):
    monkeypatch.setenv("SHUNTER_CORPUS_STORAGE_URI", f"file://{ROOT}/LICENSE")
    entries = [f"objective={objective}", "lr_scheduler.type=constant", "global_batch_size=2"]
    entries += ["dataset.source=text", "tokenizer.max_seq_len=16"] * (objective == "pretrain")
    first = job(*entries, "max_steps=3").run()
    expected = job(*entries, "max_steps=3").run("max_steps=5", "save_last=false")
    assert (first.checkpoints, expected.checkpoints) == ([3], [])
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{first.workspace.checkpoints}")
    longer = job(*entries, "max_steps=5")
    assert longer.checkpoints == [3]
    torch.testing.assert_close(longer.run().weights, expected.weights, rtol=0, atol=0)


def test_low_disk_space_takes_the_checkpoint_that_is_being_mirrored_last(job, monkeypatch):
    run = job(*STEPS, "keep_last_n_checkpoints=3").run()
    root = run.workspace.checkpoints
    (root / IN_TRANSIT).write_text(checkpoint_name(3))
    monkeypatch.setattr(CheckpointManager, "_has_room", lambda *_: len(run.checkpoints) < 3)
    assert CheckpointManager(root, AttemptDirectory(root, 0)).make_room(1)
    assert run.checkpoints == [9, 3]
