"""Configures a trainer for AWS EFA: its share of the interfaces, their variables, and one zone."""

import math

from shunter.api.base import Manifest
from shunter.api.names import EFA_VARIABLE, OUTPUT_PATH, STEP_LABEL, TRAINJOB_LABEL
from shunter.api.trainjob import Trainer
from shunter.planning.draft import StepDraft, env_names, keep_together, set_defaults
from shunter.planning.resources import count_of, gpu_count, instance_of, own_resources, set_resource
from shunter.training.engines import ENGINES
from shunter.training.hardware import CHIPS, EFA, HUGE_PAGES, NEURON, NEURON_CORE
from shunter.training.topology import Topology

_ZONE_LABEL = "topology.kubernetes.io/zone"
_LIBFABRIC = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1"}
_NCCL = {
    "NCCL_SOCKET_IFNAME": "^lo",
    "TORCH_FR_BUFFER_SIZE": "2000",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
}


def share_efa(step: StepDraft, before: Manifest, trainer: Trainer) -> None:
    """Scale the EFA interfaces and huge pages if the job changes the number of devices.

    `before` is the runtime's container, without the job's resources.
    """
    instance, own = instance_of(step), own_resources(trainer)
    if not instance or not count_of(before, EFA) or own.get(EFA):
        return
    had, has = (_devices(container, instance.device) for container in (before, step.main))
    # A single-node job on part of a node has no use for EFA, so leave it to other jobs.
    idle = step.pods_per_job == 1 and has < instance.devices
    share = 0 if idle or EFA in own or not instance.efa else has / had if had else 1
    if share == 1:
        return
    most = instance.efa * min(1, has / instance.devices)
    set_resource(step.main, EFA, math.ceil(min(most, count_of(before, EFA) * share)))
    if HUGE_PAGES not in own:
        pages = math.ceil(count_of(before, HUGE_PAGES) * share / 2**21)
        set_resource(step.main, HUGE_PAGES, pages and f"{2 * pages}Mi")


def configure_efa(job_name: str, step: StepDraft, topology: Topology) -> None:
    if not (interfaces := count_of(step.main, EFA)):
        return
    settings = dict(_LIBFABRIC)
    if not count_of(step.main, HUGE_PAGES):
        settings["FI_EFA_USE_HUGE_PAGE"] = "0"
    if topology.device in CHIPS:
        settings["FI_EFA_FORK_SAFE"] = "1"
    if topology.on_gpus:
        settings |= _NCCL | _nccl_logging(step, topology, interfaces)
    if engine := ENGINES.get(topology.engine):
        settings |= engine.efa_variables
    set_defaults(step.main, settings)
    if topology.nodes > 1:
        # EFA's traffic does not cross zones.
        keep_together(step, {TRAINJOB_LABEL: job_name, STEP_LABEL: step.name}, _ZONE_LABEL)


def _nccl_logging(step: StepDraft, topology: Topology, interfaces: int) -> dict[str, str]:
    """Make NCCL log which network it uses: to a file for Shunter's engines, else to stdout."""
    ours, settings = not topology.runs_own_code, {}
    if ours:
        settings["TORCH_FR_DUMP_TEMP_FILE"] = f"{OUTPUT_PATH}/logs/nccl-trace-"
        settings["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = "/tmp/nccl-dump-"  # for the watchdog
    if topology.nodes == 1:
        return settings
    settings[EFA_VARIABLE] = str(interfaces)
    if "NCCL_DEBUG" not in env_names(step.main):
        settings |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
        settings |= {"NCCL_DEBUG_FILE": "/tmp/nccl-%p.log"} if ours else {}
    return settings


def _devices(container: Manifest, device: str) -> float:
    if chip := CHIPS.get(device):
        return count_of(container, NEURON) or count_of(container, NEURON_CORE) / chip.cores
    return gpu_count(container)
