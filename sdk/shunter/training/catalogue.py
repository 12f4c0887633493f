"""The ClusterTrainingRuntimes that ship with Shunter."""

import json
import re
from pathlib import Path
from typing import Any

from shunter.api.base import parse
from shunter.api.documents import read_documents
from shunter.api.runtime import Runtime

_DIRECTORY = Path(__file__).parent.parent / "runtimes"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _DIRECTORY.glob("*.yaml") if path.stem != "kustomization")


def shipped_runtime(name: str) -> Runtime | None:
    if name not in shipped_names():
        return None
    return parse(Runtime, next(read_documents(_DIRECTORY / f"{name}.yaml")))


def known_config(repository: str) -> dict[str, Any] | None:
    """The config.json of a shipped runtime's model, with or without instruction tuning."""
    configs = json.loads((_DIRECTORY / "models.json").read_bytes())
    return next((c for name, c in configs.items() if _stem(name) == _stem(repository)), None)


def _stem(repository: str) -> str:
    name = repository.lower().replace("/meta-llama", "/llama")
    return re.sub(r"-(instruct|base|it|pt)$", "", name)
