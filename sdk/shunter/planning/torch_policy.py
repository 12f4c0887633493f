"""Tells `torchrun` on each node how many peers it has and where the first one is."""

import math
from collections.abc import Sequence

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.names import MASTER_PORT, POD_INDEX_LABEL, Role
from shunter.api.runtime import Runtime, TorchPolicy
from shunter.api.trainjob import Trainer
from shunter.planning.draft import StepDraft, env_value, runtime_field, set_env
from shunter.planning.merge import merge_into
from shunter.planning.neuron import neuron_workers
from shunter.planning.resources import gpu_count, own_resources, requested

RESERVED = (
    "PET_NNODES",
    "PET_NPROC_PER_NODE",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
)
SHARED_MEMORY = "/dev/shm"


def torch_variables(
    step: StepDraft, trainer: Trainer, policy: TorchPolicy, master: str, *, neuron: bool
) -> list[Manifest]:
    for variable in trainer.env or []:
        if variable.name in RESERVED:
            fix = "remove it, and use numNodes or numProcPerNode"
            raise InvalidInput("spec.trainer.env", f"{variable.name} is set by Shunter; {fix}")
    rank = {"fieldRef": {"fieldPath": f"metadata.annotations['{POD_INDEX_LABEL}']"}}
    wanted = _wanted_processes(trainer, policy)
    processes = neuron_workers(step, wanted) if neuron else _processes(step, trainer, wanted)
    return [
        {"name": "PET_NNODES", "value": str(step.pods_per_job)},
        {"name": "PET_NPROC_PER_NODE", "value": str(processes)},
        {"name": "PET_NODE_RANK", "valueFrom": rank},
        {"name": "PET_MASTER_ADDR", "value": master},
        {"name": "PET_MASTER_PORT", "value": str(MASTER_PORT)},
    ]


def _wanted_processes(trainer: Trainer, policy: TorchPolicy) -> str:
    given = (trainer.num_proc_per_node, policy.num_proc_per_node)
    return str(next((value for value in given if value not in (None, "auto")), "auto"))


def _processes(step: StepDraft, trainer: Trainer, wanted: str) -> str:
    if wanted != "cpu" and (wanted != "auto" or gpu_count(step.main)):
        return wanted
    # A job that sets only a limit means that many CPUs, not the runtime's default request.
    cpus = (requested(step.main.get("resources", {})) | own_resources(trainer)).get("cpu", 1)
    return str(max(1, math.ceil(cpus)))


def process_count(trainer: StepDraft | None) -> int | None:
    """What PET_NPROC_PER_NODE comes to, if the step has it."""
    if not trainer or not (value := env_value(trainer.main, "PET_NPROC_PER_NODE")):
        return None
    return int(value) if value.isdecimal() else gpu_count(trainer.main) or None


def open_master_port(step: StepDraft) -> None:
    ports = step.main.setdefault("ports", [])
    if all(port.get("containerPort") != MASTER_PORT for port in ports):
        ports.append({"containerPort": MASTER_PORT})


def add_shared_memory(step: StepDraft) -> None:
    """The default 64 MB is too little for NCCL and for data loaders."""
    mounted = [mount["mountPath"].rstrip("/") for mount in step.main.get("volumeMounts", [])]
    if SHARED_MEMORY not in mounted:
        name = "shunter-shm"
        merge_into(step.pod, {"volumes": [{"name": name, "emptyDir": {"medium": "Memory"}}]})
        merge_into(step.main, {"volumeMounts": [{"name": name, "mountPath": SHARED_MEMORY}]})


def inject_variables(
    steps: Sequence[StepDraft], policy: TorchPolicy, variables: list[Manifest], runtime: Runtime
) -> None:
    field = runtime_field(runtime, "mlPolicy.torch.envInjection")
    by_name = {step.name: step for step in steps}
    for target in (policy.env_injection and policy.env_injection.targets) or []:
        if not (step := by_name.get(target.job_name)):
            fix = suggestion(target.job_name, by_name)
            raise InvalidInput(field, f'there is no step "{target.job_name}"; {fix}')
        containers = {container["name"]: container for container in step.containers}
        if step.role is Role.TRAINER:
            del containers[Role.TRAINER.container]
        for name in target.container_names:
            if name not in containers:
                fix = suggestion(name, containers)
                raise InvalidInput(field, f'"{name}" is no other container of "{step.name}"; {fix}')
            set_env(containers[name], variables)
