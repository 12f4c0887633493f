import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.real_model import MODEL


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    directory = tmp_path_factory.mktemp("base")
    return Path(snapshot_download(MODEL, allow_patterns=patterns, local_dir=directory))


@pytest.fixture(scope="session")
def sample_data():
    directory = Path(os.environ.get("SAMPLE_DATA", "")).absolute()
    if not (directory / "self_instruct_seed.alpaca.json").is_file():
        pytest.skip("set SAMPLE_DATA to a folder with the data that docs/benchmarks.md lists")
    return directory


@pytest.fixture(scope="session")
def seed_tasks(sample_data):
    return sample_data / "self_instruct_seed.alpaca.json"
