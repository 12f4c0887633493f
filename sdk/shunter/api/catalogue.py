"""The ClusterTrainingRuntimes that ship with Shunter."""

from pathlib import Path

from shunter.api.documents import read_documents
from shunter.api.model import parse
from shunter.api.runtime import Runtime

_FOLDER = Path(__file__).parent.parent / "runtimes"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if path.stem != "kustomization")


def shipped_runtime(name: str) -> Runtime | None:
    if name not in shipped_names():
        return None
    return parse(Runtime, next(read_documents(_FOLDER / f"{name}.yaml")))
