"""Imports the real Megatron-Bridge, offline. hack/vendors/megatron.sh runs these tests."""

import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="disabled",
    MLFLOW_DISABLE_TELEMETRY="true",
    COMET_DISABLE_AUTO_LOGGING="1",
)


def _pretend_transformer_engine():
    """It loads only with CUDA. Two modules of the bridge that we never call import it outright."""
    # Megatron-Core can do without it, and must find that out first.
    import megatron.core.models.gpt
    import modelopt.torch.distill.plugins.megatron  # noqa: F401

    package, layers = ModuleType("transformer_engine"), ModuleType("transformer_engine.pytorch")
    vars(layers).update(
        TransformerLayer=type("Absent", (), {}), ops=SimpleNamespace(Sequential=type)
    )
    vars(package).update(pytorch=layers, __version__="2.17.0")
    sys.modules.update({module.__name__: module for module in (package, layers)})
    import megatron.bridge  # noqa: F401


if not importlib.util.find_spec("transformer_engine"):
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Megatron's small fused functions take long to build
    _pretend_transformer_engine()


@pytest.fixture(autouse=True)
def own_process_state(tmp_path, monkeypatch):
    """A recipe sets variables, and aims its outputs at the working directory."""
    (directory := tmp_path / "working").mkdir()
    monkeypatch.chdir(directory)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
