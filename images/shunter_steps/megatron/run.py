"""One attempt at a run, through Megatron-Bridge's `pretrain`."""

import logging
from typing import Any

from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from shunter.training.engines.megatron import MegatronSpec
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import VENDORS_FOLDER
from shunter_steps.core.step import StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.megatron.config import configure, resume_from
from shunter_steps.megatron.data import Samples
from shunter_steps.megatron.reporter import Reporter
from shunter_steps.megatron.weights import save_weights, start_from_weights
from shunter_steps.models.world import World
from shunter_steps.trainer.session import Attempt, Peers, Stopped
from shunter_steps.trainer.set_up import SetUp


def train(workspace: Workspace, settings: Settings, bridge: Any, config: Any, world: World) -> None:
    """`config` is a recipe's, for the model of `bridge`."""
    shape = Shape.of(bridge.hf_pretrained.to_dict())
    set_up = SetUp.checked(workspace, settings, shape, MegatronSpec.name, world)
    world, workload, order = set_up.world, set_up.workload, set_up.order
    configure(config, workload, Samples.for_training(set_up.examples, order), order.steps)
    dtype = settings.dtype or "bf16"
    heading = dtype + ", synthetic data" * settings.synthetic
    log.info("Rank %d of %d: training with Megatron-Bridge (%s)", world.rank, world.size, heading)

    peers = Peers(world.rank, world.size, world.largest)
    with Attempt.begin(workspace, workload, order, peers) as attempt:
        if attempt.start:
            resume_from(config, attempt.start.folder)
        elif not settings.from_scratch:
            start_from_weights(config, bridge, workspace.model)

        def keep(model: list[Any]) -> None:
            if not settings.synthetic:  # nobody wants weights that learnt noise
                save_weights(bridge, model, attempt.trained / VENDORS_FOLDER, world.rank)

        reporter = Reporter(attempt, order, set_up.held_out, world, keep)
        _pretrain_to_the_end(config, reporter)
        attempt.finish(set_up.summary(dtype) | reporter.notes | set_up.memory())


def _pretrain_to_the_end(config: Any, reporter: Reporter) -> None:
    logging.getLogger(pretrain.__module__).addFilter(_is_no_stop)
    try:
        pretrain(config, forward_step, callbacks=reporter.callbacks())
    except SystemExit as ending:
        # Megatron gives up in several places with status 0, which would pass for a finished run.
        log.error("Megatron exited with status %s", ending.code or 0)
    if not reporter.finished:
        raise StepError("Megatron ended before the last step; see why in the lines above")


def _is_no_stop(record: logging.LogRecord) -> bool:
    """`pretrain` reports whatever passes through it as its own failure."""
    return not (record.exc_info and isinstance(record.exc_info[1], Stopped))
