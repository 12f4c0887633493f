"""The ClusterTrainingRuntimes that ship with Shunter."""

import json
from pathlib import Path
from typing import Any

from shunter.api.base import parse
from shunter.api.documents import read_documents
from shunter.api.runtime import Runtime
from shunter.training.shape import Shape

_DIRECTORY = Path(__file__).parent.parent / "runtimes"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _DIRECTORY.glob("*.yaml") if path.stem != "kustomization")


def shipped_runtime(name: str) -> Runtime | None:
    if name not in shipped_names():
        return None
    return parse(Runtime, next(read_documents(_DIRECTORY / f"{name}.yaml")))


def known_config(repository: str) -> dict[str, Any] | None:
    """Of the runtimes' models, and of the same models with or without instruction tuning."""
    configs = json.loads((_DIRECTORY / "models.json").read_bytes())
    return next((c for name, c in configs.items() if _stem(name) == _stem(repository)), None)


def known_shape(repository: str) -> Shape | None:
    return Shape.of(config) if (config := known_config(repository)) else None


def _stem(repository: str) -> str:
    name = repository.lower().replace("/meta-llama", "/llama")
    return name.removesuffix("-instruct").removesuffix("-base")
