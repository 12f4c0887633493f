"""The exporter step: `python -m shunter_steps.export [key=value ...]`."""

import sys

from shunter.training.engines import ENGINES
from shunter.training.topology import Topology
from shunter_steps.checkpoint.mirror import send_latest
from shunter_steps.core.step import run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.export.results import write_results
from shunter_steps.storage.delivery import deliver
from shunter_steps.telemetry.trackers.senders import send_remaining_metrics


def export(workspace: Workspace) -> None:
    if engine := ENGINES.get(Topology.from_environment().engine):
        write_results(workspace, engine.parse_settings(sys.argv[1:]).given)
    send_remaining_metrics(workspace)  # first, since an offline tracker's files are results too
    deliver(workspace)
    send_latest(workspace)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(lambda: export(workspace), workspace.log_file("exporter"))
