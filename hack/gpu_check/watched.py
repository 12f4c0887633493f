"""Shunter's real loop, with a function that is called before each step."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shunter.training.engines import LoopSpec
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.store import Example
from shunter_steps.models.architecture import model_config
from shunter_steps.models.world import World
from shunter_steps.trainer.engine import Run, run_engine
from shunter_steps.trainer.loop import LoopEngine


class Enough(Exception):
    """Raised before a step, to end the run there."""


def checked_run(workspace: Workspace, settings: Settings, world: World) -> tuple[Run, World]:
    shape = Shape.of(model_config(workspace.model).to_dict())
    return Run.on_world(workspace, settings, shape, LoopSpec.name, world)


def run_watched(run: Run, world: World, before_step: Callable[[int], object]) -> LoopEngine:
    class Watched(LoopEngine):
        def train_step(self, step: int, batch: Sequence[Example], lr: float) -> dict[str, Any]:
            before_step(step)
            return super().train_step(step, batch, lr)

    engine = Watched(run, world)
    with suppress(Enough):
        run_engine(engine, run, world)
    return engine
