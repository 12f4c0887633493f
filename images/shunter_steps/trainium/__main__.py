"""The Trainium trainer: torchrun -m shunter_steps.trainium [key=value ...]"""

import os
import sys

import torch

from shunter.training.engines.trainium import TrainiumSpec
from shunter.training.objectives import parse_settings
from shunter.training.topology import Topology
from shunter_steps.core.step import exit_now, start_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.world import real_topology
from shunter_steps.trainer.engine import Run, run_engine
from shunter_steps.trainer.process import reporting_failure, run_trainer
from shunter_steps.trainium.cores import join_cores, on_neuron
from shunter_steps.trainium.engine import TrainiumEngine


def main(workspace: Workspace, *, trace_only: bool = False) -> None:
    settings = parse_settings(sys.argv[1:])
    chip = {"device": Topology.from_environment().device if on_neuron() else None}
    topology = real_topology(TrainiumSpec.name, torch.device("cpu")).model_copy(update=chip)
    shape = TrainiumSpec().validate_model(stored_config(workspace.model), settings, topology)
    run, cores = Run.of(workspace, settings, shape, topology), join_cores(settings.tensor)
    engine = TrainiumEngine(run, cores)
    engine.trace() if trace_only else run_engine(engine, run, cores)


if __name__ == "__main__":
    if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1":
        with reporting_failure():
            start_step(None)
            main(Workspace.from_environment(), trace_only=True)
        exit_now(0)
    run_trainer(main)
