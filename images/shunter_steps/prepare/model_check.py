"""Whether the model can be trained. The cache remembers a yes, which takes seconds to reach."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shunter.api.version import VERSION
from shunter.protocol.cache import key_of
from shunter.training.engines import ENGINES
from shunter.training.families import check_family, is_tied
from shunter.training.model_files import LONGEST_HEADER
from shunter.training.settings import Settings
from shunter.training.topology import Topology
from shunter_steps.core.cache import Cache
from shunter_steps.data.preparation import WEIGHT_ENDINGS
from shunter_steps.models.model_directory import stored_config


def checked_config(
    folder: Path, settings: Settings, cache: Cache | None, topology: Topology | None = None
) -> dict[str, Any]:
    """The model's config.json, with transformers' defaults filled in."""
    check_family(stored := stored_config(folder))
    question = _question(folder, settings, is_tied(stored)) if cache else None
    config = cache.recall(question) if cache and question else None
    if not config:
        config = _config_of_built_model(folder, settings)
        if cache and question:
            cache.remember(question, config)
    topology = topology or Topology()
    ENGINES[topology.engine].validate_model(config, settings, topology)
    return config


def _config_of_built_model(folder: Path, settings: Settings) -> dict[str, Any]:
    from shunter_steps.models.architecture import check_trainable, empty_model

    check_trainable(model := empty_model(folder), folder, settings)
    return dict(model.config.to_dict())


def _question(folder: Path, settings: Settings, tied: bool) -> str | None:
    """All that decides the answer. None if a file cannot be read, which the check will explain."""
    paths = sorted(folder.rglob("*"))
    try:
        files = {
            str(path.relative_to(folder)): _fingerprint(path)
            for path in paths
            if path.name == "config.json" or path.name.endswith(WEIGHT_ENDINGS)
        }
    except OSError:
        return None
    return key_of("trainable", VERSION, version("transformers"), files, tied, settings.from_scratch)


def _fingerprint(path: Path) -> tuple[int, int | str]:
    """The check reads the tensors' names and shapes, which safetensors keeps in a header."""
    status = path.stat()
    if path.suffix not in (".json", ".safetensors"):
        return status.st_size, status.st_mtime_ns
    with path.open("rb") as file:
        is_json = path.suffix == ".json"
        length = -1 if is_json else min(int.from_bytes(file.read(8), "little"), LONGEST_HEADER)
        return status.st_size, hashlib.sha256(file.read(length)).hexdigest()
