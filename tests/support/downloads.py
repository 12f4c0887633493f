"""Fixtures that run an initializer's download in this process."""

import logging
import os
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from shunter_steps.core.cache import Cache
from shunter_steps.core.step import StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.download import download


@dataclass
class Download:
    directory: Path
    was_cached: bool = False
    error: str | None = None

    @property
    def files(self):
        paths = (p.relative_to(self.directory) for p in self.directory.rglob("*") if p.is_file())
        return {str(p): (self.directory / p).read_bytes() for p in paths if "/." not in f"/{p}"}


class JoinedPool(ThreadPool):
    """After a failure an initializer exits, but here its threads would reach the next test."""

    def terminate(self):
        super().terminate()
        self.join()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries have asked to sleep. They do not sleep."""
    seconds = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def no_hub_login(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)


@pytest.fixture
def fetch(tmp_path, monkeypatch, caplog, waits, no_hub_login):
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr("shunter_steps.storage.download.ThreadPool", JoinedPool)
    monkeypatch.setenv("DOWNLOAD_RETRIES", "1")
    caplog.set_level(logging.INFO, log.name)

    def fetch(kind, uri, job=".", **env):
        workspace = Workspace(tmp_path / job)
        done = Download(workspace.root / kind)
        with patch.dict(os.environ, {name: str(value) for name, value in env.items()}):
            try:
                cache = Cache.from_environment(workspace)
                done.was_cached = download(uri, kind, done.directory, cache)
            except StepError as error:
                done.error = str(error)
        return done

    return fetch
