"""The `torch` policy: gives each node's `torchrun` the node count, its rank and the master."""

import math

from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.names import MASTER_PORT, Role
from shunter.api.runtime import Runtime, TorchPolicy
from shunter.planning import legacy
from shunter.planning.draft import JobDraft, runtime_field, set_env
from shunter.planning.elastic import elastic_policy
from shunter.planning.frameworks.base import (
    NODE_INDEX,
    Framework,
    Launch,
    add_shared_memory,
    open_port,
)
from shunter.planning.frameworks.torchtune import runs_torchtune, tune_launch
from shunter.planning.neuron import is_trainium, neuron_workers
from shunter.planning.resources import gpu_count, own_resources, requests_of

RESERVED = (
    "PET_NNODES",
    "PET_NPROC_PER_NODE",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
)


class Torch(Framework):
    """PyTorch's `torchrun`, and torchtune's `tune run`, which wraps it."""

    reserved = RESERVED

    def validate(self, runtime: Runtime) -> None:
        elastic_policy(runtime)

    def configure(self, draft: JobDraft) -> Launch | None:
        step = draft.trainer
        variables: list[Manifest] = [
            {"name": "PET_NNODES", "value": str(step.pods_per_job)},
            {"name": "PET_NPROC_PER_NODE", "value": _nproc_per_node(draft)},
            {"name": "PET_NODE_RANK", "valueFrom": NODE_INDEX},
            {"name": "PET_MASTER_ADDR", "value": draft.hostname(step)},
            {"name": "PET_MASTER_PORT", "value": str(MASTER_PORT)},
        ]
        _inject_variables(draft, variables)
        is_tune = runs_torchtune(draft)  # which gets the master as --rdzv_endpoint instead
        set_env(step.main, (v for v in variables if not is_tune or "MASTER" not in v["name"]))
        open_port(step, MASTER_PORT)
        return tune_launch(draft, self.processes_per_node(step)) if is_tune else None

    def finish(self, draft: JobDraft) -> None:
        add_shared_memory(draft.trainer)


def _policy(runtime: Runtime) -> TorchPolicy:
    return (runtime.spec.ml_policy and runtime.spec.ml_policy.torch) or TorchPolicy()


def _nproc_per_node(draft: JobDraft) -> str:
    step, wanted = draft.trainer, legacy.num_proc_per_node(draft.spec, _policy(draft.runtime))
    if is_trainium(draft.runtime):
        return str(neuron_workers(step, wanted))
    if wanted != "cpu" and (wanted != "auto" or gpu_count(step.main)):
        return wanted
    # A job that sets only a limit means that many CPUs, not the runtime's default request.
    cpus = (requests_of(step.main) | own_resources(draft.spec)).get("cpu", 1)
    return str(max(1, math.ceil(cpus)))


def _inject_variables(draft: JobDraft, variables: list[Manifest]) -> None:
    """Give the variables to the other containers that `envInjection` names."""
    injection = _policy(draft.runtime).env_injection
    field = runtime_field(draft.runtime, "mlPolicy.torch.envInjection")
    by_name = {step.name: step for step in draft.steps}
    for target in (injection and injection.targets) or []:
        if not (step := by_name.get(target.job_name)):
            fix = suggestion(target.job_name, by_name)
            raise InvalidInput(field, f'there is no step "{target.job_name}"; {fix}')
        containers = {container["name"]: container for container in step.containers}
        if step.role is Role.TRAINER:
            del containers[Role.TRAINER.container]
        for name in target.container_names:
            if name not in containers:
                fix = suggestion(name, containers)
                raise InvalidInput(field, f'"{step.name}" has no other container "{name}"; {fix}')
            set_env(containers[name], variables)
