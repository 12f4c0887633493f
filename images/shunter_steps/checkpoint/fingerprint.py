"""What a run must share with a checkpoint to go on from it. Contents count, not addresses."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shunter.training.engines.torchtune import TuneSettings
from shunter.training.memory import Workload
from shunter_steps.core.checksums import checksum
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import adjustments_identity
from shunter_steps.data.store import Store, TokenStore, open_store

_EXAMPLES_SAMPLED = 2000
_BYTES_SAMPLED = 2**16
_FIRST_WEIGHTS = "the first weights' digest"
_EPOCHS_STEPS = "an epoch's steps"
_TORCHTUNES_KEYS = (
    *("shuffle", "model.lora_rank", "model.lora_alpha", "model.lora_attn_modules"),
    *("model.apply_lora_to_mlp", "model.apply_lora_to_output", "optimizer._component_"),
)


def identity_of(workspace: Workspace, workload: Workload) -> dict[str, Any]:
    # These load torch, which `prepare` does without unless the job resumes.
    from shunter_steps.checkpoint.trained_weights import adapter_config
    from shunter_steps.data.tune_batches import step_size, whole_steps_per_epoch
    from shunter_steps.models.base_weights import weight_files

    shape, settings = workload.shape, workload.settings
    store = open_store(workspace.prepared, settings, shape)
    sizes = ("family", "layers", "hidden", "heads", "kv_heads", "head_size", "intermediate")
    identity = {
        "engine": workload.topology.engine,
        **{f"the model's {name}": getattr(shape, name) for name in (*sizes, "vocabulary", "tied")},
        "method": settings.method,
        "the data's examples": len(store),
        "the data's digest": data_digest(store),
    }
    if isinstance(store, TokenStore):  # the digest is of a sample, which one mended row can miss
        arrays = sorted(workspace.prepared.glob("*.u[0-9]*"))
        identity["the data's checksum"] = "".join(checksum(path)[:6] for path in arrays)
    if isinstance(settings, TuneSettings):
        assert isinstance(store, TokenStore)
        processes = workload.topology.processes
        identity[_EPOCHS_STEPS] = whole_steps_per_epoch(store, settings, processes)
        identity["global_batch_size"] = step_size(settings, processes)
        # `prepare` knows only some of the config's defaults, and the trainer compares the rest.
        identity |= {key: value for key, value in settings.given.items() if key in _TORCHTUNES_KEYS}
    else:
        order = {"seed", "shuffle", "global_batch_size", "held_out"}
        identity |= settings.model_dump(include=order, by_alias=True)
        if settings.uses_lora:
            adapter = adapter_config(settings)
            identity |= {f"LoRA's {k}": adapter[k] for k in ("r", "lora_alpha", "target_modules")}
    if not settings.from_scratch:
        identity[_FIRST_WEIGHTS] = _weights_digest(weight_files(workspace.model))
    return identity | adjustments_identity(workspace.prepared)


def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """A key that one side lacks is skipped, but for the first weights: those were then random."""
    saved, own = ({_FIRST_WEIGHTS: "none (random weights)", **side} for side in (saved, own))
    if "global_batch_size" in saved:  # the trainer then knows whether an epoch's length matters
        own = {key: value for key, value in own.items() if key != _EPOCHS_STEPS}
    changed = (key for key in own if key in saved and saved[key] != own[key])
    return [f"{key} is {saved[key]} there and {own[key]} here" for key in changed]


def check_same(saved: Mapping[str, Any], own: Mapping[str, Any], place: str, fix: str) -> None:
    if found := differences(saved, own):
        raise StepError(f"{place} is of another run: {'; '.join(found)}. {fix}")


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
