"""Damage to checkpoints and trained weights is found and named, and nothing is deleted for it."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shunter.protocol.termination import read_report
from shunter_steps.checkpoint.checkpoints import Checkpoint, Damaged, checkpoint_directories, seal
from shunter_steps.checkpoint.manager import CheckpointManager
from shunter_steps.checkpoint.mirror import open_remote, send_latest
from shunter_steps.core.checksums import check_weights, hashing
from shunter_steps.core.fence import AttemptDirectory
from shunter_steps.core.step import StepError
from shunter_steps.models.world import World
from shunter_steps.storage.file import FileStorage
from tests.support.commands import BIN, run
from tests.support.loop_job import STEPS, mirrored

ALONE = World(0, 1, torch.device("cpu"))
TENSORS = "rank-00000-000.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def blotted(content, byte=0):
    """With 4 KiB of that byte in the middle, where its tensors' values stay aligned."""
    middle = len(content) // 16 * 8
    return content[:middle] + bytes([byte]) * 4096 + content[middle + 4096 :]


def blot(path, byte=0):
    path.write_bytes(blotted(path.read_bytes(), byte))


def contents(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def raise_lost_steps(record):
    record.write_text(record.read_text().replace('"lost_steps": 0', '"lost_steps": 1'))


HARMS = {
    "zeros": (TENSORS, blot),
    "0xFF": (TENSORS, lambda path: blot(path, 0xFF)),
    "cut short": ("metrics.jsonl", lambda path: os.truncate(path, 20)),
    "missing": (TENSORS, Path.unlink),
    "no record": ("checkpoint.json", Path.unlink),
    "half a record": ("checkpoint.json", lambda path: os.truncate(path, 20)),
    "a digit of the record": ("checkpoint.json", raise_lost_steps),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_taken(job, caplog, harm):
    broken, (name, damage) = job().crash(at=8), HARMS[harm]
    damage((newest := checkpoint_directories(broken.workspace.checkpoints)[0]) / name)
    left = contents(newest)
    torch.testing.assert_close(broken.run().weights, job().run().weights, rtol=0, atol=0)
    (aside,) = broken.workspace.checkpoints.glob("damaged/step-000000006-*")
    assert (contents(aside), broken.checkpoints) == (left, [9, 6])
    assert any("damaged" in line and name in line for line in caplog.messages)


def test_when_none_can_be_read_it_fails_and_goes_on_once_they_are_back(job, monkeypatch):
    broken = job().crash(at=8)
    records = list(broken.workspace.checkpoints.glob("step-*/checkpoint.json"))
    for record in records:
        record.rename(record.with_suffix(".away"))
    with pytest.raises(StepError, match=r"step-000000006: it has no checkpoint\.json"):
        broken.run()
    assert len(broken.losses) == 8
    with monkeypatch.context() as patch:  # as `shunter resume` starts a successor
        patch.setenv("SHUNTER_RESUME_FROM", f"file://{broken.workspace.checkpoints}")
        with pytest.raises(StepError, match=r"step-000000006: it has no checkpoint\.json"):
            job()
    for record in records:
        record.with_suffix(".away").rename(record)
    assert broken.run(at=6, then=pytest.fail).losses == job().run().losses


@pytest.mark.acceptance
def test_the_report_of_unreadable_or_earlier_checkpoints_is_not_that_of_none(job, tmp_path):
    broken, path = job().crash(at=4), tmp_path / "report"
    root = broken.workspace.root
    blot(checkpoint_directories(broken.workspace.checkpoints)[0] / TENSORS)

    def report_of(attempt, *changes):
        path.unlink(missing_ok=True)
        env = {"SHUNTER_WORKSPACE": root, "SHUNTER_REPORT": path, "SHUNTER_ATTEMPT": attempt}
        torchrun = [
            BIN / "torchrun",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        run(*torchrun, "-m", "shunter_steps.train", *STEPS, *changes, env=env)
        return read_report(path.read_text())

    report = report_of(1)
    assert (report.trouble, report.lost_steps, TENSORS in report.message) == ("lasting", None, True)
    (root / "checkpoints").rename(root / "earlier-checkpoints-1")
    report = report_of(2, "optimizer.lr=1e30")
    assert (report.step, report.checkpoint, report.lost_steps) == (1, None, None)


@pytest.fixture
def manager(tmp_path):
    (own := AttemptDirectory(tmp_path, 0)).take_over()
    return CheckpointManager(tmp_path, own)


def add(manager, step, keep=9, ranks=3):
    (staged := manager.own.path / f"step-{step:09}").mkdir()
    for rank in range(ranks):
        with hashing(staged, rank) as flush:
            (staged / f"part-{rank}").write_bytes(bytes(range(1, 256)) * 1000)
            flush(staged / f"part-{rank}")
    manager.add(staged, {"step": step, "fingerprint": {}}, keep)
    return manager.root / staged.name


def steps_in(root):
    return [int(directory.name[5:14]) for directory in checkpoint_directories(root)]


@pytest.mark.parametrize("part", range(3))
def test_the_ranks_share_the_reading_and_agree(manager, part):
    add(manager, 1)
    blot(add(manager, 2) / f"part-{part}")
    values, barrier = [0, 0, 0], threading.Barrier(3, timeout=60)

    def choose(rank):
        def largest(value):
            barrier.wait()
            values[rank] = value
            barrier.wait()
            return max(values)

        return manager.newest_whole(SimpleNamespace(rank=rank, size=3, largest=largest)).step

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(choose, range(3))) == [1, 1, 1]
    assert steps_in(manager.root / "damaged") == [2]


def test_a_run_whose_last_checkpoint_has_vanished_does_not_start_over(manager):
    assert manager.newest_whole(ALONE, last_saved=None) is None
    with pytest.raises(StepError, match="step-000000006: it is missing"):
        manager.newest_whole(ALONE, last_saved=6)


def test_a_checksum_is_of_the_file_as_its_rank_wrote_it(tmp_path):
    with hashing(tmp_path, 1) as flush:
        (part := tmp_path / "part").write_bytes(b"1" * 300_000)
        flush(part)
    blot(part)
    seal(tmp_path, {"step": 1, "fingerprint": {}})
    assert list(Checkpoint.skim(tmp_path).files) == ["part"]
    with pytest.raises(Damaged, match="part"):
        Checkpoint.open(tmp_path)


def test_pruning_neither_deletes_nor_counts_a_damaged_checkpoint(manager):
    add(manager, 1), add(manager, 2)
    (add(manager, 3) / "checkpoint.json").unlink()
    add(manager, 4, keep=2)
    assert (steps_in(manager.root), steps_in(manager.root / "damaged")) == ([4, 2], [3])


def test_low_disk_space_takes_neither_the_damaged_nor_the_last_whole_one(manager):
    add(manager, 1), add(manager, 2)
    blot(add(manager, 3) / "part-1")
    assert not manager.make_room(2**70)
    assert (steps_in(manager.root), steps_in(manager.root / "damaged")) == ([2], [3])


def test_damage_to_the_trained_weights_is_named(job):
    finished = job("max_steps=1").run()
    check_weights(finished.workspace.trained)
    blot(shard := next(finished.workspace.trained.rglob("*.distcp")))
    with pytest.raises(StepError, match=f"damaged.*{shard.name}"):
        check_weights(finished.workspace.trained)


def test_trained_weights_that_lack_their_record_are_set_aside(job):
    finished = job("max_steps=1").run()
    (finished.workspace.trained / "training.json").unlink()
    left = contents(finished.workspace.trained)
    finished.run()
    assert list(map(contents, finished.workspace.checkpoints.glob("damaged/trained-*"))) == [left]


def names_in(address, workspace, step):
    with open_remote(address, "") as remote:
        return sorted(name for name in remote.sizes() if name.startswith(f"step-{step:09}"))


@pytest.mark.parametrize("harm", ["zeros", "no record"])
def test_damage_in_the_mirror_is_passed_over_and_never_pruned(job, address, monkeypatch, harm):
    first = mirrored(job, address, monkeypatch, 4, 7)
    directory = names_in(address, first.workspace, 6)[0].partition("/")[0]
    with open_remote(address, "") as remote:
        if harm == "zeros":
            remote.write(name := f"{directory}/{TENSORS}", blotted(remote.read(name)))
        else:
            remote.storage.delete(f"{directory}/checkpoint.json")
    left = names_in(address, first.workspace, 6)

    monkeypatch.setenv("SHUNTER_RESUME_FROM", address)
    second = job(*STEPS, "keep_last_n_checkpoints=1")
    assert second.checkpoints == [3]
    assert send_latest(second.run().workspace)
    assert names_in(address, first.workspace, 6) == sorted([*left, f"{directory}/damaged"])
    assert not names_in(address, first.workspace, 3)
    assert job().checkpoints == [9]


def test_a_mirror_whose_records_are_away_is_not_taken_for_empty(job, tmp_path, monkeypatch):
    mirrored(job, address := f"file://{tmp_path}/mirror", monkeypatch, 4)
    (record,) = tmp_path.glob("mirror/step-*/checkpoint.json")
    record.rename(tmp_path / "away")
    with pytest.raises(StepError, match="holds checkpoints already"):
        job()
    monkeypatch.setenv("SHUNTER_RESUME_FROM", address)
    with pytest.raises(StepError, match=r"damaged.*no checkpoint\.json"):
        job()
    (tmp_path / "away").rename(record)
    assert job().checkpoints == [3]


def test_a_half_sent_checkpoint_does_not_count_and_is_pruned(job, tmp_path, monkeypatch):
    for variable in ("SHUNTER_CHECKPOINTS_TO", "SHUNTER_RESUME_FROM"):
        monkeypatch.setenv(variable, f"file://{tmp_path}/mirror")
    first, upload = job().crash(at=4), FileStorage.upload

    def lose_the_record(storage, name, source):
        if name.endswith("checkpoint.json"):
            raise OSError("the mount went away")
        upload(storage, name, source)

    with monkeypatch.context() as patch:
        patch.setattr(FileStorage, "upload", lose_the_record)
        assert not send_latest(first.workspace)
    assert steps_in(tmp_path / "mirror") == [3]
    second = job()
    assert second.checkpoints == []
    assert send_latest(second.run().workspace)
    assert steps_in(tmp_path / "mirror") == [9]


def test_a_damaged_checkpoint_is_not_mirrored(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CHECKPOINTS_TO", f"file://{tmp_path}/mirror")
    broken = job().crash(at=8)
    blot(checkpoint_directories(broken.workspace.checkpoints)[0] / TENSORS)
    assert send_latest(broken.workspace)
    assert steps_in(tmp_path / "mirror") == [3]


def test_a_volume_that_was_moved_can_be_resumed_from(job, tmp_path, monkeypatch):
    expected = job().run().losses
    shutil.move(job().crash(at=8).workspace.root, tmp_path / "moved")
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{tmp_path}/moved/checkpoints")
    assert job().run(at=6, then=pytest.fail).losses == expected


def without_checksums(directory):
    """As checkpoints were before they had checksums of whole files and a history of settings."""
    record = json.loads((directory / "checkpoint.json").read_text())
    for key in ("checksums", "record_checksum", "settings_history"):
        del record[key]
    del record["fingerprint"]["data.checksum"]
    (directory / "checkpoint.json").write_text(json.dumps(record))
    return directory


def test_an_older_checkpoint_gets_the_checks_that_it_allows(job, monkeypatch):
    entries = [*STEPS, "max_steps=3"]
    directory = without_checksums(
        checkpoint_directories(job(*entries).run().workspace.checkpoints)[0]
    )
    monkeypatch.setenv("SHUNTER_RESUME_FROM", f"file://{directory}")
    unknown = {"first_step": 1, "last_step": 3, "settings": None}
    assert job(*entries).run().summary["settings_history"] == [unknown]
    with pytest.raises(StepError, match=r"no step.*optimizer\.lr"):
        job(*entries, "optimizer.lr=1e-3")
    blot(directory / TENSORS, 0xFF)
    with pytest.raises(StepError, match="step 3 is damaged"):
        job().run()
