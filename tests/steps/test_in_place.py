import json
import os
import shutil

import pytest

from shunter.training.objectives import parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.storage.download import download
from tests.support.tiny import save_rows


def test_a_model_and_a_dataset_are_linked_to(tiny_model, tmp_path, monkeypatch):
    workspace, rows = Workspace(tmp_path / "work"), save_rows(tmp_path / "rows.jsonl")
    monkeypatch.setenv("SHUNTER_IN_PLACE", "true")
    for _ in range(2):
        download(f"file://{tiny_model}", "model", workspace.model, None)
    download(f"file://{rows}", "dataset", workspace.dataset, None)
    assert (workspace.model / "model.safetensors").readlink() == tiny_model / "model.safetensors"
    assert (workspace.dataset / "rows.jsonl").readlink() == rows
    prepare(workspace, parse_settings([]))
    assert json.loads((workspace.prepared / "dataset.json").read_text())["examples"]


def test_a_link_never_replaces_its_own_file(tmp_path, monkeypatch):
    text = (rows := save_rows(tmp_path / "dataset/rows.jsonl")).read_text()
    monkeypatch.setenv("SHUNTER_IN_PLACE", "true")
    download(f"file://{rows}", "dataset", rows.parent, None)
    assert rows.read_text() == text


def test_weights_that_change_under_the_job_are_not_used(tiny_model, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    monkeypatch.setenv("SHUNTER_IN_PLACE", "true")
    download(f"file://{source}", "model", linked := tmp_path / "model", None)
    assert BaseWeights(linked).shapes
    os.utime(source / "model.safetensors", (0, 0))
    with pytest.raises(StepError, match=r"source/model\.safetensors"):
        BaseWeights(linked)
