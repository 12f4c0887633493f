import os

import pytest
import torch
import yaml

from tests.support.commands import BIN, ROOT, free_ports, run
from tests.vendors.trainium.compiler import with_a_compiler
from tests.vendors.trainium.runs import LAUNCHER

pytestmark = pytest.mark.vendors


def test_the_script_learns_behind_the_launcher(tmp_path, monkeypatch):
    job = yaml.safe_load((ROOT / "examples/trainium-script.yaml").read_text())
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    variables = with_a_compiler(tmp_path) | {"SHUNTER_WORKSPACE": tmp_path}
    variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_ports(1)[0]}
    done = run(*LAUNCHER, *job["spec"]["trainer"]["command"], env=variables, check=True)
    assert "Compiling the graphs ahead" in done.output
    weight = torch.load(tmp_path / "output/model.pt")["weight"]
    torch.testing.assert_close(weight, torch.ones(1, 16), atol=1e-3, rtol=0)


def test_the_locked_libraries_import_beside_the_images_numpy():
    """Those that a script may use, and that the mirror needs."""
    modules = "datasets, evaluate, peft, trl.trainer.sft_trainer, shunter_steps.storage.s3"
    # torch first: pyarrow would load the host's C++ library, which may be too old for conda's.
    script = f"import torch, numpy, {modules}; print(numpy.__version__)"
    assert run(BIN / "python", "-c", script, check=True).stdout.split()[-1] == "1.26.4"
