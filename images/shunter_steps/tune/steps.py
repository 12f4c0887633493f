"""The data loader through which Shunter records, saves and resumes a recipe's steps.

The recipes have no hook at a step's end, and can begin only with an epoch. So they are told that
the run has one epoch, and this loader gives them the batches of all the steps that are left.
When a recipe asks for a step's first batch, it has finished the step before.
"""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

from shunter_steps.checkpoint.checkpoints import Checkpoint
from shunter_steps.core.step import StepError
from shunter_steps.data.tune_batches import fill_last_step
from shunter_steps.tune.recorder import Recorder
from shunter_steps.tune.saved_state import RecipeState


class StepLoader:
    """The recipe's data loader. It must be made before the recipe sets up its data."""

    def __init__(self, recipe: Any, recorder: Recorder, fills_last_step: bool) -> None:
        self._recipe, self._recorder, self._fills_last_step = recipe, recorder, fills_last_step
        self._session = recorder.session
        self._accumulation: int = recipe._gradient_accumulation_steps
        self._epochs, recipe.total_epochs = recipe.total_epochs, 1
        self._limit, recipe.max_steps_per_epoch = recipe.max_steps_per_epoch, None
        recipe._log_every_n_steps = 1  # so that no step is saved before its loss is checked
        self._plain_data, recipe._setup_data = recipe._setup_data, self._set_up_data
        self._plain_schedule, recipe._setup_lr_scheduler = recipe._setup_lr_scheduler, self._resume

    def _set_up_data(self, **options: Any) -> "StepLoader":
        self._loader = self._plain_data(**options)
        self.sampler = self._loader.sampler
        if self._fills_last_step:
            fill_last_step(self.sampler, self._loader.batch_size * self._accumulation)
        steps = len(self._loader) // self._accumulation
        self._per_epoch: int = min(steps, self._limit or steps)
        return self

    def _resume(self, **options: Any) -> Any:
        """Load the checkpoint, if there is one, and return the scheduler at its step."""
        self._state = RecipeState(self._recipe, self._recorder.world)
        self._recipe.global_step = done = self._session.first_step - 1
        groups = [group for each in self._state.optimizers for group in each.param_groups]
        if self._session.resume_from:
            self._check_order(self._session.resume_from)
            self._state.restore(self._session.resume_from)
            for group in groups:
                group.setdefault("initial_lr", deepcopy(group["lr"]))
        schedule = self._plain_schedule(**options | {"last_epoch": done - 1})
        if len(self._state.optimizers) > 1:  # the schedule reaches the others only after a step
            for group in groups:
                group["lr"] = groups[0]["lr"]
        return schedule

    def _check_order(self, start: Checkpoint) -> None:
        """An epoch's length may change only while the run is still in its first."""
        # A checkpoint of 0.1.0 has the length in its fingerprint instead.
        saved = self._session.metadata.get("steps_per_epoch", self._per_epoch)
        if saved != self._per_epoch and start.step > min(saved, self._per_epoch):
            raise StepError(
                f"an epoch has {saved} steps in the checkpoint of step {start.step}, and "
                f"{self._per_epoch} now; restore its max_steps_per_epoch, and raise epochs"
            )

    def __len__(self) -> int:
        return int(self._epochs * self._per_epoch * self._accumulation)

    def state_dict(self) -> dict[str, Any]:
        """Empty: the place in the data is a function of the step."""
        return {}

    def __iter__(self) -> Iterator[Any]:
        self._session.metadata["steps_per_epoch"] = self._per_epoch
        self._session.start_training()
        for step, batches in self._steps_left():
            self._recorder.begin_step(step)
            yield from batches
            self._recorder.end_step(step, self._state.save)

    def _steps_left(self) -> Iterator[tuple[int, Iterator[Any]]]:
        first_epoch, done = divmod(self._session.first_step - 1, self._per_epoch)
        for epoch in range(first_epoch, self._epochs):
            self.sampler.set_epoch(epoch)
            seen = done * self._accumulation * self._loader.batch_size
            self.sampler.load_state_dict({self.sampler._YIELDED: seen})
            batches = iter(self._loader)
            for within in range(done, self._per_epoch):
                yield epoch * self._per_epoch + within + 1, islice(batches, self._accumulation)
            done = 0
