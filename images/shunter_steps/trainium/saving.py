"""Checkpoints, in the form that Shunter's own loop gives them, and the final weights."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.checkpoint.saved_state import WEIGHT, SavedState, block_key, write_blocks
from shunter_steps.checkpoint.trained_weights import VENDORS_FOLDER
from shunter_steps.core.checksums import fsync, hashing
from shunter_steps.models.parts import Part
from shunter_steps.models.tensor_files import save_tensors
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.figures import NOTES
from shunter_steps.trainer.session import Attempt, Due, Stopped
from shunter_steps.trainium.learner import Learner
from shunter_steps.trainium.model import parts_of
from shunter_steps.trainium.optimizer import MOMENTS


def save_if_due(attempt: Attempt, learner: Learner, step: int, notes: dict[str, Any]) -> None:
    """`notes` are for summary.json, and cannot be worked out again later."""
    cores, trouble = learner.cores, None
    if not (due := attempt.due()):
        return
    folder = attempt.stage(step)
    try:
        with hashing(folder, cores.rank) as flush:
            for path in _write_state(folder, learner, (WEIGHT, *MOMENTS), torch.float32, notes):
                flush(path)
    except (OSError, SafetensorError) as error:
        trouble = error
    attempt.abandon(step, trouble) if cores.largest(bool(trouble)) else attempt.publish(step)
    if due is Due.STOP:
        raise Stopped
    attempt.carry_on()


def write_weights(trained: Path, learner: Learner, step: int) -> None:
    """As transformers' safetensors. The ranks share the joining, so none holds the whole model."""
    folder = trained / VENDORS_FOLDER
    cores, dtype, scratch = learner.cores, learner.model.config.dtype, folder / "blocks"
    scratch.mkdir(parents=True, exist_ok=True)
    for path in _write_state(scratch, learner, (WEIGHT,), dtype, {}):
        fsync(path)
    cores.barrier()
    wholes = _whole_parts(learner)
    count = min(cores.size, len(wholes))
    files = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    if cores.rank < count:
        saved = SavedState(Checkpoint(scratch, {"step": step}))
        names = list(wholes)[cores.rank :: count]
        tensors = {name: saved.read(WEIGHT, name, wholes[name]).to(dtype) for name in names}
        save_tensors(tensors, folder / files[cores.rank])
        with hashing(trained, cores.rank) as flush:
            flush(folder / files[cores.rank])
    cores.barrier()
    if cores.rank == 0:
        shutil.rmtree(scratch)
        weight_map = {name: files[index % count] for index, name in enumerate(wholes)}
        index = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index)


def _whole_parts(learner: Learner) -> dict[str, Part]:
    wholes = {}
    for own_name, parameter in learner.model.named_parameters():
        parts = parts_of(own_name, parameter.shape, range(len(parameter)), learner.cores)
        for name, part in parts.items():
            rows, *columns = (slice(0, size) for size in part.whole)
            wholes[name] = Part(part.whole, rows, tuple(columns))
    return wholes


def _write_state(
    folder: Path, learner: Learner, kinds: tuple[str, ...], dtype: torch.dtype, notes: object
) -> Iterator[Path]:
    """Yields each file as it is written."""
    if (rank := learner.cores.rank) == 0:
        (folder / NOTES).write_text(json.dumps(notes))
    for kind in kinds:
        blocks = {
            block_key(kind, name, part): values.to(dtype)
            for name, part, values in learner.optimizer.own_blocks(kind)
        }
        yield write_blocks(blocks, folder / f"rank-{rank:05}-{kind}.safetensors")
        heartbeat.beat()
