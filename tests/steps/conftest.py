import shutil

import pytest

from shunter_steps.core.workspace import Workspace
from tests.support.loop_job import address, job  # noqa: F401


@pytest.fixture
def workspace(tmp_path, tiny_model):
    workspace = Workspace(tmp_path)
    shutil.copytree(tiny_model, workspace.model)
    workspace.dataset.mkdir()
    workspace.output.mkdir()
    return workspace
