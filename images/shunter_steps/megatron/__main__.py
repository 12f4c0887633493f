"""The Megatron trainer: torchrun -m shunter_steps.megatron [key=value ...]"""

import os
import sys

import torch

from shunter.training.engines.megatron import RECIPE_VARIABLE, MegatronSpec
from shunter.training.objectives import parse_settings
from shunter.training.topology import Topology
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.world import joined_world, settle_on_the_cpu
from shunter_steps.trainer.process import run_trainer


def main(workspace: Workspace) -> None:
    settings = parse_settings(sys.argv[1:])
    MegatronSpec().validate_model(stored_config(workspace.model), settings, Topology())
    if not torch.cuda.is_available():
        settle_on_the_cpu()  # which explains a GPU that is held but cannot be used
        raise StepError("Megatron needs NVIDIA GPUs; on a CPU, use a pretrain runtime")

    # These imports fail without CUDA.
    try:
        from megatron.bridge.training.config import apply_environment_variables
    except ModuleNotFoundError as error:
        raise StepError(f"{error.name} is not installed; use the megatron image") from None
    from shunter_steps.megatron.config import load_recipe, model_bridge
    from shunter_steps.megatron.run import train

    bridge = model_bridge(workspace.model)
    config = load_recipe(os.environ.get(RECIPE_VARIABLE, ""), bridge)
    # The recipe's settings for NCCL and the allocator count only before those have started.
    apply_environment_variables(config)
    with joined_world() as world:
        train(workspace, settings, bridge, config, world)


if __name__ == "__main__":
    run_trainer(main)
