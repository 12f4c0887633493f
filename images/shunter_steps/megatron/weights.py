"""Converts weights between transformers' safetensors and Megatron's sharded model."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shunter.training.engines.megatron import EXPORT_SHARD_BYTES
from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter_steps.core.step import StepError
from shunter_steps.megatron.config import override
from shunter_steps.models.base_weights import BaseWeights, weight_files
from shunter_steps.models.tensor_files import in_files, save_model_files
from shunter_steps.telemetry.heartbeat import heartbeat


def start_from_weights(config: Any, bridge: Any, directory: Path) -> None:
    """Load the base weights in a hook, as `pretrained_checkpoint` leaves missing ones random."""
    if weight_files(directory)[0].suffix != ".safetensors" or (
        EMBEDDINGS not in BaseWeights(directory).shapes
    ):
        raise StepError(
            f"model.init=checkpoint needs safetensors that hold {EMBEDDINGS}; "
            "save the whole model again with transformers"
        )
    override(config.model, perform_initialization=False)
    # Before the optimizer is built, so that its fp32 copies start from the same values.
    config.model.register_pre_wrap_hook(
        functools.partial(bridge.load_hf_weights, hf_path=directory)
    )


def save_weights(bridge: Any, model: list[Any], directory: Path, rank: int) -> None:
    """Write safetensors shard by shard, where the bridge's writer would hold the whole model."""
    tensors = bridge.export_hf_weights(model, cpu=rank == 0, show_progress=False)
    if rank:
        for _ in tensors:
            heartbeat.beat()
        return
    directory.mkdir(parents=True)
    config = bridge.hf_pretrained

    def own() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            heartbeat.beat()
            if name != HEAD or not config.tie_word_embeddings:
                # A copy, since the parts of a fused matrix are views, which safetensors refuses.
                yield name, tensor.clone(memory_format=torch.contiguous_format)

    save_model_files(in_files(own(), EXPORT_SHARD_BYTES), directory)
    config.save_pretrained(directory)
