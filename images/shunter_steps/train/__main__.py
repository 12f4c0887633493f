"""torchrun -m shunter_steps.train [key=value ...]"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from shunter.training.engines import LoopSpec
from shunter.training.objectives import parse_settings
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.checkpoint.saved_state import SavedState, own_blocks
from shunter_steps.core.checksums import hash_shards
from shunter_steps.core.step import StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.models.architecture import model_config
from shunter_steps.models.build import load_model
from shunter_steps.models.parts import is_a_copy
from shunter_steps.models.tensor_files import part_name, save_shards
from shunter_steps.models.tensor_parallel import cut_dimension
from shunter_steps.models.world import World, joined_world
from shunter_steps.trainer.figures import notes_before_training
from shunter_steps.trainer.loop import held_out_loss, optimizer_for, train_steps
from shunter_steps.trainer.process import run_trainer
from shunter_steps.trainer.saving import Saver
from shunter_steps.trainer.session import Attempt, Peers
from shunter_steps.trainer.set_up import SetUp


def train(workspace: Workspace, settings: Settings, world: World) -> Any:
    """Returns the trained model."""
    shape = Shape.of(model_config(workspace.model).to_dict())
    set_up = SetUp.checked(workspace, settings, shape, LoopSpec.name, world)
    world, workload, order, held_out = set_up.world, set_up.workload, set_up.order, set_up.held_out
    summary = set_up.summary(workload.dtype)

    peers = Peers(world.rank, world.size, world.largest)
    with Attempt.begin(workspace, workload, order, peers) as attempt:
        saved = SavedState(attempt.start) if attempt.start else None
        adjustments = Adjustments.read(workspace.prepared)
        model = load_model(workspace.model, settings, world, saved, adjustments)
        optimizer = optimizer_for(model, settings)
        _introduce(model, summary, world)
        if saved:
            saved.restore(optimizer, model, world)
            notes = saved.notes
        else:
            before = held_out_loss(model, held_out, settings, world)
            notes = notes_before_training(before, len(held_out))
        if notes and attempt.first_step > order.steps:  # the last step may have had no evaluation
            notes["held_out_loss"] = held_out_loss(model, held_out, settings, world)
        saver = Saver(attempt, lambda: own_blocks(model, optimizer, world), notes, world)
        attempt.carry_on()
        data = (set_up.examples, held_out)
        try:
            for step in train_steps(model, optimizer, data, order, world, attempt.first_step):
                attempt.record(step)
                saver.after(step.step)
        except StepError:  # the job ends here, and the save under way may be its only one
            saver.wait()
            raise
        saver.wait()

        memory = set_up.memory()
        if not settings.synthetic:  # nobody wants weights that learnt noise
            save_shards(folder := attempt.trained, dict(_own_tensors(model, world)))
            hash_shards(folder, world.rank)
            world.barrier()
        attempt.finish(summary | notes | memory)
    return model


def _introduce(model: Any, summary: dict[str, Any], world: World) -> None:
    heading = "{method}, {dtype}, {device}".format_map(summary)
    heading += ", synthetic data" if summary.get("synthetic") else ""
    count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    log.info(
        "Rank %d of %d: training %s parameters (%s)", world.rank, world.size, f"{count:,}", heading
    )


def _own_tensors(model: Any, world: World) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not is_a_copy(name, model, world):
            dimension = cut_dimension(name) if world.tensor > 1 else None
            part = name if dimension is None else part_name(name, dimension, world.tensor_rank)
            yield part, parameter.detach()


def main(workspace: Workspace) -> None:
    settings = parse_settings(sys.argv[1:])
    with joined_world() as world:
        train(workspace, settings, world)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_trainer(lambda: main(workspace), workspace)
