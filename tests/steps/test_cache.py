import logging
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter.protocol.cache import locked, remove, stored_entries
from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.data import preparation
from shunter_steps.data.store import TokenStore
from shunter_steps.prepare.__main__ import prepare
from tests.support.commands import free_ports, run
from tests.support.tiny import CHATML, ROWS, save_rows, save_tokenizer
from tests.support.web import COMMIT, Hub, OneObject, serving


@pytest.fixture
def initialize(fetch, tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE", str(tmp_path / "cache"))

    def initialize(job, uri="hf://org/name", **env):
        done = fetch("dataset", uri, job, **env)
        done.path = done.directory / "a.json"
        return done

    return initialize


@pytest.fixture
def hub(monkeypatch):
    hub = Hub({"main": {"a.json": b"one"}, "same": {"a.json": b"one"}})
    with serving(hub.handler()) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        yield hub


def test_jobs_side_by_side_fetch_once_and_share_the_bytes(hub, tmp_path):
    def initialize(job, uri):
        env = {"STORAGE_URI": uri, "SHUNTER_WORKSPACE": tmp_path / job, "HF_HOME": tmp_path / "hf"}
        env |= {"SHUNTER_CACHE": tmp_path / "cache", "HF_TOKEN": "", "HF_HUB_DISABLE_XET": 1}
        run(sys.executable, "-m", "shunter_steps.initialize", "dataset", env=env, check=True)
        return tmp_path / job / "dataset/a.json"

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(initialize, "ab", ["hf://org/name", "hf://org/name@same"])
    assert first.read_bytes() == b"one"
    assert first.samefile(second)
    assert hub.fetched == ["a.json"]


def test_new_content_is_fetched_and_only_offline_mode_gets_the_last(initialize, hub):
    first = initialize("a")
    hub.revisions["main"] = {"a.json": b"two"}
    hub.outages = 1  # which must not pass for being offline
    second = initialize("b", DOWNLOAD_RETRIES=1)
    assert second.path.read_bytes() == b"two"
    assert first.path.read_bytes() == b"one"
    nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}
    refused = initialize("c", **nowhere)
    assert "HF_HUB_OFFLINE" in refused.error
    assert not refused.path.exists()
    assert initialize("d", HF_HUB_OFFLINE=1).path.read_bytes() == b"two"


def test_a_pinned_commit_needs_no_network_once_it_is_cached(initialize, hub):
    hub.revisions[COMMIT] = hub.revisions["main"]
    initialize("a", uri := f"hf://org/name@{COMMIT}")
    hub.outages = 99
    assert initialize("b", uri).path.read_bytes() == b"one"


def test_s3_that_cannot_be_reached_is_not_replaced_by_the_cache(initialize):
    keys = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    with serving(OneObject) as endpoint:
        assert initialize("a", "s3://b/a.json", ENDPOINT=endpoint, **keys).path.exists()
    refused = initialize("b", "s3://b/a.json", ENDPOINT=endpoint, **keys)
    assert refused.error
    assert not refused.path.exists()


def test_a_file_that_a_job_has_changed_is_not_handed_on(initialize, hub):
    (path := initialize("a").path).chmod(0o644)
    path.write_bytes(b"spoilt")
    assert initialize("b").path.read_bytes() == b"one"


def test_s3_objects_are_cached_by_their_content(initialize, s3):
    for job, content, cached in (("a", b"one", False), ("b", b"one", True), ("c", b"two", False)):
        done = initialize(job, s3.put("cached/a.json", content), **s3.env)
        assert done.path.read_bytes() == content
        assert done.was_cached == cached


def test_pruning_spares_jobs_files_and_an_entry_in_use(initialize, hub, tmp_path):
    job = initialize("a")
    (entry,) = stored_entries(tmp_path)
    with locked(tmp_path / "cache", entry.name.rpartition("/")[2]):
        assert remove(tmp_path, [entry.name]) == []
    assert remove(tmp_path, [entry.name, "a", ".."]) == [entry]
    assert stored_entries(tmp_path) == []
    assert job.path.read_bytes() == b"one"


def test_tokens_are_cached_by_all_that_decides_them(workspace, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHUNTER_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)

    def is_cached(*entries, place=workspace):
        caplog.clear()
        prepare(place, parse_settings(entries))
        return "from the cache" in caplog.text

    save_rows(workspace.dataset / "a.jsonl")
    assert not is_cached()
    other = Workspace(tmp_path / "other")
    for name in ("dataset", "model"):
        shutil.copytree(workspace.root / name, other.root / name)
    assert is_cached("epochs=3", "model.lora_rank=2", "dataset.held_out=2", place=other)
    record = TokenStore(other.prepared).record

    for entry in (
        "tokenizer.max_seq_len=64",
        "dataset.train_on_input=true",
        "dataset.split=train[:2]",
        "dataset.ignore_fields=input",
    ):
        assert not is_cached(entry)
    assert is_cached()
    assert TokenStore(workspace.prepared).record == record
    save_rows(workspace.dataset / "a.jsonl", ROWS[::-1])
    assert not is_cached()
    save_tokenizer(workspace.model, CHATML + " ")
    assert not is_cached()
    monkeypatch.setattr(preparation, "RULES_VERSION", preparation.RULES_VERSION + 1)
    assert not is_cached()
