"""torchrun -m shunter_steps.trainium [key=value ...]"""

import os
import sys

from shunter.training.objectives import parse_settings
from shunter_steps.core.step import exit_now, start_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.trainer.process import reporting_failure, run_trainer
from shunter_steps.trainium.loop import Run

if __name__ == "__main__":
    workspace = Workspace.from_environment()
    if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1":
        with reporting_failure():
            start_step(None)
            Run.join(workspace, parse_settings(sys.argv[1:])).trace()
        exit_now(0)
    run_trainer(lambda: Run.join(workspace, parse_settings(sys.argv[1:])).train(), workspace)
