"""The `trained` directory, in which the trainer leaves its weights and summary for the exporter."""

from pathlib import Path
from typing import Any

from shunter.training.memory import Workload
from shunter_steps.core.workspace import read_record, write_record
from shunter_steps.data.store import Store

_RECORD = "training.json"
TORCHTUNE_DIR = "epoch_last"
VENDOR_DIR = "model"


def describe_run(workload: Workload, dtype: str, store: Store) -> dict[str, Any]:
    """The part of summary.json that is known before training."""
    settings, topology = workload.settings, workload.topology
    return {
        "engine": topology.engine,
        "objective": settings.objective,
        "method": settings.objective if settings.reads_corpus else settings.method,
        "dtype": dtype,
        "device": "cuda" if topology.on_gpus else "cpu",
        "processes": topology.processes,
        "parallel": {
            "data": workload.replicas,
            "tensor": settings.tensor,
            "pipeline": settings.pipeline,
            **({"expert": settings.expert} if settings.expert > 1 else {}),
            **({"context": settings.context} if settings.context > 1 else {}),
        },
        **store.counts,
        "settings": settings.given,
        **(
            {"adapter": settings.adapter_config(workload.shape.family)}
            if settings.uses_lora
            else {}
        ),
    }


def finish_trained(directory: Path, summary: dict[str, Any]) -> None:
    write_record(directory / _RECORD, summary)


def is_trained(directory: Path) -> bool:
    return (directory / _RECORD).exists()


def training_summary(directory: Path) -> dict[str, Any]:
    return read_record(directory / _RECORD, "the trainer")


def trained_at(directory: Path) -> float:
    return (directory / _RECORD).stat().st_mtime
