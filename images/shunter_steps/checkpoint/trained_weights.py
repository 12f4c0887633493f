"""The `trained` directory, in which the trainer leaves its weights and summary for the exporter."""

from pathlib import Path
from typing import Any

from shunter.training.memory import Workload
from shunter_steps.core.workspace import read_record, write_record
from shunter_steps.data.store import Store

_RECORD = "training.json"
TORCHTUNES_FOLDER = "epoch_last"
VENDORS_FOLDER = "model"


def describe_run(workload: Workload, dtype: str, store: Store) -> dict[str, Any]:
    """The part of summary.json that is known before training."""
    settings, topology = workload.settings, workload.topology
    return {
        "engine": topology.engine,
        "method": settings.objective if settings.reads_corpus else settings.method,
        "dtype": dtype,
        "device": "cuda" if topology.on_gpus else "cpu",
        "processes": topology.processes,
        "parallel": {
            "data": workload.replicas,
            "tensor": settings.tensor,
            "pipeline": settings.pipeline,
        },
        **store.counts,
        "settings": settings.given,
        **({"adapter": settings.adapter_config} if settings.uses_lora else {}),
    }


def finish_trained(folder: Path, summary: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    write_record(folder / _RECORD, summary)


def is_trained(folder: Path) -> bool:
    return (folder / _RECORD).exists()


def training_summary(folder: Path) -> dict[str, Any]:
    return read_record(folder / _RECORD, "the trainer")


def trained_at(folder: Path) -> float:
    return (folder / _RECORD).stat().st_mtime
