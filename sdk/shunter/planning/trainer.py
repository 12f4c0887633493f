"""Applies `spec.trainer` to the trainer step."""

from collections.abc import Sequence

from shunter.api.errors import InvalidInput
from shunter.api.names import DEFAULT_RESOURCES_LABEL, HOME, TRAINING_LOOP_MODULE
from shunter.api.runtime import Runtime
from shunter.api.settings import parse_settings
from shunter.api.trainjob import Trainer, TrainJob
from shunter.planning.draft import StepDraft, set_env
from shunter.planning.jobs import pod_address
from shunter.planning.resources import merge_resources
from shunter.planning.torch_policy import (
    inject_variables,
    open_master_port,
    processes_per_node,
    torch_variables,
)
from shunter.planning.tune_command import TUNE_RUN, split_config_word, tune_command


def configure_trainer(
    job: TrainJob, runtime: Runtime, step: StepDraft, steps: Sequence[StepDraft]
) -> None:
    trainer = job.spec.trainer or Trainer()
    _size(step, trainer, runtime)
    command = trainer.command
    if step.main.get("command", [])[:2] == TUNE_RUN:
        step.main["command"] = split_config_word(step.main["command"])
    if policy := runtime.spec.ml_policy and runtime.spec.ml_policy.torch:
        master = pod_address(job, runtime.spec.template.spec, step.name)
        variables = torch_variables(step, trainer, policy, master)
        inject_variables(steps, policy, variables, runtime)
        if command == TUNE_RUN:
            processes = processes_per_node(step, trainer, policy)
            command = tune_command(step, runtime.name, trainer.args or [], processes, master)
            variables = [entry for entry in variables if "MASTER" not in entry["name"]]
        set_env(step.main, variables)
        open_master_port(step)
    # Each is replaced alone: a new command keeps the runtime's args.
    given = {"image": trainer.image, "command": command, "args": trainer.args}
    step.main.update({field: value for field, value in given.items() if value})
    if trainer.image and step.main.get("workingDir") == HOME and not _writes_function(command):
        del step.main["workingDir"]  # the job's own image knows where its code is
    set_env(step.main, (variable.manifest() for variable in trainer.env or []))


def _writes_function(command: Sequence[str] | None) -> bool:
    """Kubeflow's SDK saves a function in the working directory, which must then be writable."""
    return any("read -r -d '' SCRIPT" in word for word in command or [])


def _size(step: StepDraft, trainer: Trainer, runtime: Runtime) -> None:
    if wanted := trainer.resources_per_node:
        if (runtime.metadata.labels or {}).get(DEFAULT_RESOURCES_LABEL) == "true":
            requests = (wanted.limits or {}) | (wanted.requests or {})
            wanted = wanted.model_copy(update={"requests": requests})
        merge_resources(step.main, wanted)
    nodes = trainer.num_nodes
    if nodes is None and (policy := runtime.spec.ml_policy):
        nodes = 1 if policy.num_nodes is None else policy.num_nodes
    if nodes is not None:
        step.template["spec"]["parallelism"] = nodes
    if not step.pods_per_job:
        raise InvalidInput("spec.trainer.numNodes", "is 0, so nothing would train; use 1 or more")


def loop_settings(step: StepDraft) -> list[str] | None:
    """The checked `key=value` words for Shunter's loop, or None if the step runs other code."""
    words = [*step.main.get("command", []), *step.main.get("args", [])]
    if TRAINING_LOOP_MODULE not in words:
        return None
    entries = words[words.index(TRAINING_LOOP_MODULE) + 1 :]
    # Kubernetes fills in $(VARIABLE) later, and `prepare` checks the result.
    parse_settings([entry for entry in entries if "$(" not in entry], "spec.trainer.args")
    return entries
