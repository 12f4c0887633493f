"""The fingerprint: what a job must share with a checkpoint to resume from it."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shunter.training.engines.torchtune import TorchtuneSpec, TuneSettings
from shunter.training.memory import Workload
from shunter_steps.core.checksums import checksum
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import adjustments_fingerprint
from shunter_steps.data.store import Store, TokenStore, open_store

Fingerprint = Mapping[str, Any]

_EXAMPLES_SAMPLED = 2000
_BYTES_SAMPLED = 2**16
_SIZES = (
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "head_size",
    "intermediate",
    "vocabulary",
    "tied",
)
_TORCHTUNE_KEYS = (
    *("shuffle", "model.lora_rank", "model.lora_alpha", "model.lora_attn_modules"),
    *("model.apply_lora_to_mlp", "model.apply_lora_to_output", "optimizer._component_"),
)
# Checkpoints of release 0.1.0 lack these. Any other key that only one side has is a difference.
_OPTIONAL = ("objective", "data.checksum", "adjustments")


def fingerprint_of(workspace: Workspace, workload: Workload) -> Fingerprint:
    """The job's fingerprint. It depends on the contents of model and data, not on their URIs."""
    # These load torch, which `prepare` avoids unless the job resumes.
    from shunter_steps.data.tune_batches import step_size, whole_steps_per_epoch
    from shunter_steps.models.base_weights import weight_files

    shape, settings = workload.shape, workload.settings
    store = open_store(workspace.prepared, settings, shape)
    values = {
        "engine": workload.topology.engine,
        "objective": settings.objective,
        "method": settings.method,
        "model.family": shape.model_type,
        **{f"model.{size}": getattr(shape, size) for size in _SIZES},
        "data.examples": len(store),
        "data.digest": data_digest(store),
    }
    if shape.experts:
        sizes = ("experts", "experts_per_token", "expert_intermediate")
        values |= {f"model.{size}": getattr(shape, size) for size in sizes}
    if isinstance(store, TokenStore):  # the digest covers a sample, and can miss one edited row
        arrays = sorted(workspace.prepared.glob("*.u[0-9]*"))
        values["data.checksum"] = "".join(checksum(path)[:6] for path in arrays)
    if isinstance(settings, TuneSettings):
        assert isinstance(store, TokenStore)
        processes = workload.topology.processes
        values["steps_per_epoch"] = whole_steps_per_epoch(store, settings, processes)
        values["global_batch_size"] = step_size(settings, processes)
        values |= {key: value for key, value in settings.given.items() if key in _TORCHTUNE_KEYS}
    else:
        effective = settings.model_dump(by_alias=True, mode="json")
        values |= {key: effective[key] for key in settings.fingerprint_keys}
        if shares := settings.shares:
            values["dataset.weights"] = {name: float(share) for name, share in shares.items()}
        for key in ("r", "lora_alpha", "target_modules") if settings.uses_lora else ():
            values[f"lora.{key}"] = settings.adapter_config(shape.family)[key]
    if not settings.from_scratch:
        values["base_weights.digest"] = _weights_digest(weight_files(workspace.model))
    return values | adjustments_fingerprint(workspace.prepared)


def differences(saved: Fingerprint, own: Fingerprint) -> list[str]:
    """Describe each key in which a checkpoint's fingerprint differs from the job's."""
    optional = set(_OPTIONAL)
    if own.get("engine") == TorchtuneSpec.name:
        # `prepare` knows only some of the config's defaults, and the trainer compares the rest.
        optional |= {*_TORCHTUNE_KEYS, "global_batch_size"}
    skipped = {key for key in optional if key not in saved or key not in own}
    if "global_batch_size" in saved:  # the trainer then decides whether the epoch may change
        skipped.add("steps_per_epoch")
    return describe_changes(saved, own, (key for key in {**own, **saved} if key not in skipped))


def describe_changes(saved: Fingerprint, own: Fingerprint, keys: Iterable[str]) -> list[str]:
    values = ((key, saved.get(key, "unset"), own.get(key, "unset")) for key in keys)
    return [f"{key} was {old} and is now {new}" for key, old, new in values if old != new]


def check_same(saved: Fingerprint, own: Fingerprint, checkpoint: str, fix: str) -> None:
    if found := differences(saved, own):
        raise StepError(f"{checkpoint} belongs to another run: {'; '.join(found)}. {fix}")


def data_digest(store: Store) -> str:
    digest = hashlib.sha256(str(store.counts.get("tokens")).encode())
    for index in np.unique(np.linspace(0, len(store) - 1, _EXAMPLES_SAMPLED, dtype=np.int64)):
        example = store[int(index)]
        digest.update(example.tokens.astype("<u4").tobytes() + example.is_target.tobytes())
    return digest.hexdigest()[:12]


def _weights_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(_BYTES_SAMPLED))
    return digest.hexdigest()[:12]
