import logging
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter.protocol.cache import holdings, locked, remove
from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.data import preparation
from shunter_steps.data.store import TokenStore
from shunter_steps.prepare.__main__ import prepare
from tests.steps.test_initialize import OneObject
from tests.support.commands import free_ports, run
from tests.support.tiny import CHATML, ROWS, save_rows, save_tokenizer
from tests.support.web import COMMIT, Hub, serving


@pytest.fixture
def fetch(tmp_path):
    def fetch(job, address="hf://org/name", **env):
        base = {
            "STORAGE_URI": address,
            "SHUNTER_WORKSPACE": tmp_path / job,
            "SHUNTER_CACHE": tmp_path / "cache",
        }
        base |= {
            "DOWNLOAD_RETRIES": 0,
            "HF_TOKEN": "",
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_DISABLE_XET": 1,
        }
        base["AWS_EC2_METADATA_DISABLED"] = "true"
        done = run(sys.executable, "-m", "shunter_steps.initialize", "dataset", env=base | env)
        done.path = tmp_path / job / "dataset/a.json"
        return done

    return fetch


@pytest.fixture
def hub(monkeypatch):
    hub = Hub({"main": {"a.json": b"one"}, "same": {"a.json": b"one"}})
    with serving(hub.handler()) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        yield hub


def test_jobs_side_by_side_fetch_once_and_share_the_bytes(fetch, hub):
    with ThreadPoolExecutor() as pool:
        jobs = list(
            pool.map(fetch, "abc", ["hf://org/name", "hf://org/name", "hf://org/name@same"])
        )
    assert [job.path.read_bytes() for job in jobs] == [b"one"] * 3
    assert (hub.fetched, len({job.path.stat().st_ino for job in jobs})) == (["a.json"], 1)


def test_new_content_is_fetched_and_only_offline_mode_gets_the_last(fetch, hub):
    first = fetch("a")
    hub.revisions["main"] = {"a.json": b"two"}
    hub.outages = 1  # which must not pass for being offline
    second = fetch("b", DOWNLOAD_RETRIES=1)
    assert (second.path.read_bytes(), first.path.read_bytes()) == (b"two", b"one")
    nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}
    refused = fetch("c", **nowhere)
    assert refused.returncode == 1
    assert not refused.path.exists()
    assert fetch("d", HF_HUB_OFFLINE=1).path.read_bytes() == b"two"


def test_a_pinned_commit_needs_no_network_once_it_is_cached(fetch, hub):
    hub.revisions[COMMIT] = hub.revisions["main"]
    fetch("a", uri := f"hf://org/name@{COMMIT}")
    hub.outages = 99
    assert fetch("b", uri).path.read_bytes() == b"one"


def test_s3_that_cannot_be_reached_is_not_replaced_by_the_cache(fetch):
    keys = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    with serving(OneObject) as endpoint:
        assert fetch("a", "s3://b/a.json", ENDPOINT=endpoint, **keys).path.exists()
    refused = fetch("b", "s3://b/a.json", ENDPOINT=endpoint, **keys)
    assert refused.returncode == 1
    assert not refused.path.exists()


def test_a_file_that_a_job_has_changed_is_not_handed_on(fetch, hub):
    (path := fetch("a").path).chmod(0o644)
    path.write_bytes(b"spoilt")
    assert fetch("b").path.read_bytes() == b"one"


def test_s3_objects_are_cached_by_their_content(fetch, s3):
    for job, content, cached in (("a", b"one", False), ("b", b"one", True), ("c", b"two", False)):
        done = fetch(job, s3.put("cached/a.json", content), **s3.env)
        assert (done.path.read_bytes(), "from the cache" in done.stdout) == (content, cached)


def test_pruning_spares_jobs_files_and_an_entry_in_use(fetch, hub, tmp_path):
    job = fetch("a")
    (entry,) = holdings(tmp_path)
    with locked(tmp_path / "cache", entry.name.rpartition("/")[2]):
        assert remove(tmp_path, [entry.name]) == []
    assert remove(tmp_path, [entry.name, "a", ".."]) == [entry]
    assert (holdings(tmp_path), job.path.read_bytes()) == ([], b"one")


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
