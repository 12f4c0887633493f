"""The command of the runtimes, with nothing stood in for."""

import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import pytest
import torch
from megatron.bridge.training.config import apply_environment_variables
from transformers import AutoModelForCausalLM

from shunter.protocol.termination import ATTEMPT_VARIABLE
from shunter.training.engines.megatron import RECIPE_VARIABLE
from shunter_steps.megatron.config import load_recipe, model_bridge
from tests.vendors.megatron.jobs import (
    ARGS,
    RECIPE_OF,
    by_shunters_loop,
    read_metrics,
    shape_of,
    small_workspace,
)

pytestmark = pytest.mark.vendors

GPUS = torch.cuda.device_count()
# Wide enough for the fused kernels, with enough layers that fp8 reaches some.
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 512}
SHAPE |= {"num_hidden_layers": 4}


def launch(workspace, *args, processes=1, attempt=0):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    variables = {"SHUNTER_WORKSPACE": str(workspace.root), ATTEMPT_VARIABLE: str(attempt)}
    variables[RECIPE_VARIABLE] = RECIPE_OF[shape_of(workspace).model_type]
    command += ["-m", "shunter_steps.megatron", *ARGS, *args]
    return subprocess.Popen(command, env=os.environ | variables)


def test_the_release_is_the_pinned_one():
    assert version("megatron-bridge").split("+")[0] == "0.6.2"


def test_a_recipes_variables_can_be_set_before_the_processes_meet(tmp_path):
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    os.environ["NCCL_NVLS_ENABLE"] = "1"
    bridge = model_bridge(small_workspace(tmp_path).model)
    apply_environment_variables(load_recipe(RECIPE_OF["qwen3"], bridge))
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert os.environ["NCCL_NVLS_ENABLE"] == "1"


def test_without_a_gpu_it_names_the_runtime_to_use(tmp_path):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert launch(workspace := small_workspace(tmp_path)).wait() == 1
    assert "on a CPU, use a pretrain runtime" in workspace.log_file("rank-0").read_text()


@pytest.mark.parametrize("family", ["qwen3", "llama"])
@pytest.mark.parametrize(
    ("processes", "setting"),
    [
        (1, "dtype=bf16"),
        (1, "dtype=fp8"),
        (2, "parallel.tensor=1"),
        (2, "parallel.tensor=2"),
        (2, "parallel.pipeline=2"),
    ],
)
def test_on_gpus_it_follows_shunters_loop(tmp_path, family, processes, setting):
    if processes > GPUS or (setting == "dtype=fp8" and torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("needs more or newer GPUs")
    workspace = small_workspace(tmp_path / "job", family, **SHAPE)
    args = "model.init=checkpoint", "dataset.held_out=3", "optimizer.lr=1e-3"
    reference, _ = by_shunters_loop(workspace, *args)

    assert launch(workspace, *args, setting, processes=processes).wait() == 0

    for key in ("loss", "grad_norm", "held_out_loss"):
        own, wanted = ([line.get(key) for line in read_metrics(w)] for w in (workspace, reference))
        assert own == pytest.approx(wanted, rel=0.1 if setting == "dtype=fp8" else 0.03)
    directory = workspace.trained / "model"
    assert not any(
        AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)[1].values()
    )


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_on_a_gpu_it_resumes_after_sigterm(tmp_path):
    whole, workspace = (small_workspace(tmp_path / name, **SHAPE) for name in ("whole", "job"))
    assert launch(whole, "max_steps=500").wait() == 0

    first = launch(workspace, "max_steps=500")
    while first.poll() is None and not (
        workspace.metrics.exists() and workspace.metrics.read_text()
    ):
        time.sleep(0.01)
    first.send_signal(signal.SIGTERM)
    assert first.wait() != 0
    assert launch(workspace, "max_steps=500", attempt=1).wait() == 0

    assert "Resuming from the checkpoint" in workspace.log_file("rank-0").read_text()
    own, wanted = ([line["loss"] for line in read_metrics(w)] for w in (workspace, whole))
    assert own[:50] == pytest.approx(wanted[:50], rel=0.02)
    assert len(own) == 500
