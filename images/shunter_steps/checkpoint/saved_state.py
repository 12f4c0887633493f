"""The loop's files in a checkpoint: blocks of tensors, each named by its place in the whole.

Any layout can therefore read what any other wrote. The schedule, the dropout and the data are
functions of the step, so the weights and the optimizer's moments are all the state there is.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.core.step import StepError
from shunter_steps.models.parts import Part, is_a_copy, local, placed_like, whole_names
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.figures import NOTES

WEIGHT = "weight"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def block_key(kind: str, name: str, part: Part) -> str:
    return f"{kind}:{name}@{','.join(str(span.start) for span in part.spans)}"


def own_blocks(
    model: Any, optimizer: torch.optim.Optimizer, world: World
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or is_a_copy(name, model, world):
            continue
        name = whole_names([name], model)[0]
        part = Part.of(name, parameter, world)
        moments = {kind: optimizer.state[parameter][kind] for kind in _MOMENTS}
        for kind, tensor in {WEIGHT: parameter, **moments}.items():
            if (block := local(tensor.detach())).numel():
                yield block_key(kind, name, part), block


def write_blocks(blocks: dict[str, torch.Tensor], path: Path) -> Path:
    """The caller flushes the file, so that it can be hashed meanwhile."""
    save_file(blocks, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
    return path


class SavedState:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._step = checkpoint.step
        # An older checkpoint has checksums of each file's ends only.
        self._is_unchecked = "samples" in checkpoint.record and "checksums" not in checkpoint.record
        self.notes: dict[str, Any] = json.loads((checkpoint.folder / NOTES).read_bytes())
        self._blocks: dict[str, list[tuple[Path, str, list[slice]]]] = {}
        for path in checkpoint.folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    tensor, _, corner = key.partition("@")
                    sizes = zip(corner.split(","), file.get_slice(key).get_shape(), strict=True)
                    spans = [slice(int(start), int(start) + size) for start, size in sizes]
                    self._blocks.setdefault(tensor, []).append((path, key, spans))

    def read(self, kind: str, name: str, part: Part) -> torch.Tensor:
        values = torch.empty([span.stop - span.start for span in part.spans])
        missing = values.numel()
        for path, key, spans in self._blocks.get(f"{kind}:{name}", []):
            shared = [
                slice(max(theirs.start, own.start), min(theirs.stop, own.stop))
                for theirs, own in zip(spans, part.spans, strict=True)
            ]
            if all(span.start < span.stop for span in shared):
                with safe_open(path, "pt") as file:
                    block = file.get_slice(key)[_within(shared, spans)]
                    values[_within(shared, part.spans)] = block
                missing -= block.numel()
        if missing:
            raise StepError(f"the checkpoint of step {self._step} lacks a part of {name}")
        if self._is_unchecked and not values.isfinite().all():
            problem = f"the checkpoint of step {self._step} is damaged: {name} is not finite"
            raise StepError(f"{problem}; move that checkpoint away to go on from the one before")
        return values

    def restore(self, optimizer: torch.optim.Optimizer, model: Any, world: World) -> None:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                name = whole_names([name], model)[0]
                part, state = Part.of(name, parameter, world), optimizer.state[parameter]
                state["step"] = torch.tensor(float(self._step), device=world.device)
                for kind in _MOMENTS:
                    state[kind] = placed_like(parameter, self.read(kind, name, part), world)
                heartbeat.beat()


def _within(spans: list[slice], frame: Any) -> tuple[slice, ...]:
    return tuple(
        slice(span.start - outer.start, span.stop - outer.start)
        for span, outer in zip(spans, frame, strict=True)
    )
