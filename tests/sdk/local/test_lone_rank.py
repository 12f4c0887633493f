import sys

import pytest

from shunter.backends.local.programs import without_torchrun
from tests.support.commands import BIN, free_ports, run

LOOP = ["torchrun", "-m", "shunter_steps.train", "epochs=2"]
ALONE = {
    "PET_NNODES": "1",
    "PET_NPROC_PER_NODE": "1",
    "PET_NODE_RANK": "0",
    "PET_MASTER_ADDR": "127.0.0.1",
    "PET_MASTER_PORT": "29500",
}


def test_a_lone_rank_is_told_what_torchrun_would_tell_it():
    given = ALONE | {"PET_MASTER_PORT": str(free_ports(1)[0])}
    printed = run(BIN / "torchrun", "--no-python", "env", env=given, check=True).stdout
    command, variables = without_torchrun(LOOP, given)
    assert command == [sys.executable, "-u", *LOOP[1:]]
    assert variables.keys() > {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    assert {f"{name}={value}" for name, value in variables.items()} <= set(printed.splitlines())


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        pytest.param(LOOP, {"PET_NNODES": "2"}, id="two-nodes"),
        pytest.param(LOOP, {"PET_NPROC_PER_NODE": "2"}, id="two-processes"),
        pytest.param(LOOP, {"PET_TEE": "3"}, id="an-option-as-a-variable"),
        pytest.param(LOOP, {"PYTHON_EXEC": "mine"}, id="another-interpreter"),
        pytest.param(["torchrun", "--tee=3", *LOOP[1:]], {}, id="an-option"),
        pytest.param(["torchrun", "mine.py"], {}, id="the-users-own-code"),
    ],
)
def test_anything_else_keeps_torchrun(command, changes):
    assert without_torchrun(command, ALONE | changes) == (command, ALONE | changes)
