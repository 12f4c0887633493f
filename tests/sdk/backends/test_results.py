import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from shunter.api.errors import InvalidInput
from shunter.backends.results import RECORD, copy_results, holds_results

NAMES = ("model/model.safetensors", "adapter/adapter_config.json", "summary.json")


def results_of(tmp_path, uid):
    for name in NAMES:
        (path := tmp_path / uid / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(uid)
    return tmp_path / uid


def owners(copy):
    return {name: (copy / name).read_text() for name in NAMES if (copy / name).exists()}


@pytest.fixture
def copy(tmp_path):
    copy_results(results_of(tmp_path, "one"), tmp_path / "copy", "one", replace=False)
    return tmp_path / "copy"


def test_a_copy_that_lost_a_file_inside_is_no_copy(copy):
    assert holds_results(copy, "one")
    assert not holds_results(copy, "other")
    (copy / NAMES[0]).unlink()
    assert not holds_results(copy, "one")


def test_a_copy_that_was_overwritten_is_no_copy(copy):
    written = (copy / NAMES[0]).stat().st_mtime
    (copy / NAMES[0]).write_text("two")
    os.utime(copy / NAMES[0], (written + 5, written + 5))
    assert not holds_results(copy, "one")


@pytest.mark.parametrize("record", ["{", "[]", '{"formatVersion": 1, "uid": "one"}'])
def test_a_copy_with_a_damaged_record_is_no_copy(copy, record):
    (copy / RECORD).write_text(record)
    assert not holds_results(copy, "one")


def test_the_earlier_copy_stays_if_the_new_one_does_not_fit(copy, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(OSError, match="No space"):
        copy_results(results_of(tmp_path, "two"), copy, "two", replace=True)
    assert holds_results(copy, "one")
    assert not list(copy.glob(".shunter-arriving-*"))


@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize("interrupted_at", range(2 * len(NAMES)))
def test_an_interrupted_replacement_mixes_and_loses_nothing(
    copy, tmp_path, monkeypatch, move, interrupted_at
):
    rename, calls, results = Path.rename, count(), results_of(tmp_path, "two")

    def watched(source, target):
        found = owners(copy)
        assert len(set(found.values())) <= 1
        assert "summary.json" not in found or len(found) == len(NAMES)
        if next(calls) == interrupted_at:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", watched)
    with pytest.raises(KeyboardInterrupt):
        copy_results(results, copy, "two", replace=True, move=move)
    assert holds_results(copy, "one")
    copy_results(results, copy, "two", replace=True, move=move)
    assert holds_results(copy, "two")
    assert owners(copy) == dict.fromkeys(NAMES, "two")


def test_a_copy_that_arrives_meanwhile_is_not_replaced(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(shutil, "copytree", copytree)
        copy_results(results_of(tmp_path, "one"), tmp_path / "copy", "one", replace=False)
        return copytree(*arguments)

    copytree = shutil.copytree
    monkeypatch.setattr(shutil, "copytree", overtaken)
    with pytest.raises(InvalidInput):
        copy_results(results_of(tmp_path, "two"), tmp_path / "copy", "two", replace=False)
    assert holds_results(tmp_path / "copy", "one")
