"""What is due to a stored TrainJob in any phase, the final ones too."""

from collections.abc import Iterator

from shunter.api.base import Manifest
from shunter.lifecycle.actions import Action, SetProcessCount
from shunter.lifecycle.observed import Observed


def upkeep(body: Manifest, observed: Observed) -> Iterator[Action]:
    # Kubeflow's SDK cannot list a namespace in which one job has the old string form. Only "cpu"
    # and "gpu" need the runtime to become a number, so `reconcile` sees to those while they matter.
    written = body["spec"].get("trainer", {}).get("numProcPerNode")
    if isinstance(written, str) and written.isdecimal():
        yield SetProcessCount(int(written))
    elif written == "auto" or (isinstance(written, str) and observed.status.ending):
        yield SetProcessCount(None)
