import shutil

import pytest

from shunter_steps.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, tiny_model):
    workspace = Workspace(tmp_path)
    shutil.copytree(tiny_model, workspace.model)
    workspace.dataset.mkdir()
    workspace.output.mkdir()
    return workspace
