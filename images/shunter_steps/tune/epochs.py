"""Checkpoints between torchtune's epochs. Its first process gathers all, so that one writes."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torchtune import training
from torchtune.config._utils import _get_component_from_path

from shunter_steps.recovery.attempt import Attempt

STEP_KEY = "global_step"
_FILE = "state.pt"


def running_recipe() -> Any:
    """A recipe tells its components nothing of itself, or of each other."""
    callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(context=0))
    return next(caller for caller in callers if hasattr(caller, "epochs_run"))


def save_epoch(attempt: Attempt, step: int, state: dict[str, Any]) -> None:
    if not attempt.has_room():
        return
    # An epoch's order is a function of its number. An adapter's base is in the download.
    unwanted = {training.DATALOADER_KEY}
    unwanted |= {training.MODEL_KEY} if training.ADAPTER_KEY in state else set()
    folder = attempt.stage(step)
    try:
        with (folder / _FILE).open("wb") as file:
            torch.save(
                {key: state[key] for key in state.keys() - unwanted} | {STEP_KEY: step}, file
            )
    except (OSError, RuntimeError) as error:
        attempt.abandon(step, error)
    else:
        attempt.publish(step)
    attempt.carry_on()


def saved_epoch(recorder: Any) -> dict[str, Any]:
    """Empty if there is none. Only the first process has a `recorder`."""
    start = recorder and recorder.attempt.start
    chosen = [start and start.folder, recorder and recorder.optimizer_options]
    if dist.is_initialized():
        dist.broadcast_object_list(chosen)
    folder, options = chosen
    if not folder:
        return {}
    state = torch.load(folder / _FILE, "cpu", mmap=True, weights_only=True)
    _set_options(state[training.OPT_KEY], options)
    return {training.DATALOADER_KEY: None, **state}


def optimizer_options(config: Any) -> dict[str, Any]:
    """The arguments of the config's optimizer, with the defaults of those that it leaves out."""
    parameters = inspect.signature(_get_component_from_path(config._component_)).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return defaults | dict(OmegaConf.to_container(config, resolve=True))


def _set_options(saved: dict[str, Any], options: dict[str, Any]) -> None:
    """The job may have others by now, and the saved ones would outrank them."""
    # With optimizer_in_bwd each parameter has an optimizer, and only one knows of the schedule.
    optimizers = [saved] if "param_groups" in saved else saved.values()
    groups = [group for optimizer in optimizers for group in optimizer["param_groups"]]
    peak = max(group.get("initial_lr", group["lr"]) for group in groups)
    factor = options.get("lr", peak) / peak
    for group in groups:
        rates = {key: group[key] * factor for key in group.keys() & {"lr", "initial_lr"}}
        group |= {key: options[key] for key in group.keys() & options.keys()} | rates
