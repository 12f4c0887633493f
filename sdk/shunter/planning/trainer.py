"""Applies `spec.trainer` to the trainer step."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

from shunter.api.core import amount
from shunter.api.errors import InvalidInput
from shunter.api.names import DEFAULT_RESOURCES_LABEL, HOME, Role
from shunter.api.runtime import Runtime
from shunter.api.trainjob import Trainer, TrainJob
from shunter.planning.draft import StepDraft, set_env, step_with_role
from shunter.planning.efa import share_efa
from shunter.planning.jobs import pod_address
from shunter.planning.kueue import match_quota
from shunter.planning.neuron import choose_cores, is_trainium
from shunter.planning.pretraining import settings_in_variables
from shunter.planning.resources import count_of, gpu_count, instance_of, merge_resources
from shunter.planning.torch_policy import (
    inject_variables,
    open_master_port,
    process_count,
    torch_variables,
)
from shunter.planning.tune_command import (
    TUNE_RUN,
    WORKER,
    TuneLaunch,
    TuneRun,
    reads_prepared_data,
    split_config_word,
)
from shunter.training.engines import ENGINE_MODULES, ENGINES
from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.hardware import NEURON, NEURON_CORE, WITHOUT_FP8
from shunter.training.parallelism import check_devices
from shunter.training.settings import Settings
from shunter.training.topology import OWN_CODE, Topology

_FIELD = "spec.trainer.args"
# glibc's caches of small blocks keep the holes between freed tensors from joining. On a CPU that
# costs a third more memory, and buys no speed.
TIDY_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


@dataclass(frozen=True)
class Training:
    topology: Topology
    settings: Sequence[str] = ()
    """The checked `key=value` words, if the engine is one of Shunter's."""

    @cached_property
    def parsed(self) -> Settings:
        # Kubernetes fills in $(VARIABLE) later, and `prepare` checks the result.
        known = [word for word in self.settings if "$(" not in word]
        return ENGINES[self.topology.engine].parse_settings(known, _FIELD)


def configure_trainer(
    job: TrainJob, runtime: Runtime, step: StepDraft, steps: Sequence[StepDraft], *, accepted: bool
) -> Training:
    trainer = job.spec.trainer or Trainer()
    _size(step, trainer, runtime)
    match_quota(job, step.main, accepted=accepted)
    if step.main.get("command", [])[:2] == TUNE_RUN:
        step.main["command"] = split_config_word(step.main["command"])
    # Each is replaced alone: a new command keeps the runtime's args.
    given = {"image": trainer.image, "args": trainer.args}
    step.main.update({field: value for field, value in given.items() if value})
    tune = _apply_torch_policy(job, runtime, step, steps)
    if trainer.command and not tune:
        step.main["command"] = trainer.command
    in_our_home = step.main.get("workingDir") == HOME
    if trainer.image and in_our_home and not _writes_function(trainer.command):
        del step.main["workingDir"]  # the job's own image knows where its code is
    set_env(step.main, (variable.manifest() for variable in trainer.env or []))

    if tune and tune.settings is not None:
        return Training(_topology(step, TorchtuneSpec.name, _is_single_device(step)), tune.settings)
    words = [*step.main.get("command", []), *step.main.get("args", [])]
    if module := next((word for word in words if word in ENGINE_MODULES), None):
        settings = _settings_after(module, step)
        return _checked(Training(_topology(step, ENGINE_MODULES[module].name), settings))
    return Training(_topology(step, OWN_CODE))


def _apply_torch_policy(
    job: TrainJob, runtime: Runtime, step: StepDraft, steps: Sequence[StepDraft]
) -> TuneRun | None:
    trainer = job.spec.trainer or Trainer()
    if not (policy := runtime.spec.ml_policy and runtime.spec.ml_policy.torch):
        return None
    master = pod_address(job, runtime.spec.template.spec, step.name)
    variables = torch_variables(step, trainer, policy, master, neuron=is_trainium(runtime))
    inject_variables(steps, policy, variables, runtime)
    ours = reads_prepared_data(step.main.get("command", []))
    is_tune = trainer.command == TUNE_RUN or (ours and not trainer.command)
    set_env(
        step.main, (entry for entry in variables if not is_tune or "MASTER" not in entry["name"])
    )
    open_master_port(step)
    if not is_tune:
        return None

    command, args = step.main.get("command", []), step.main.pop("args", [])
    single = _is_single_device(step)
    launch = TuneLaunch(
        runtime.name, command, args, _topology(step, TorchtuneSpec.name), single, master
    )
    has_dataset = step_with_role(steps, Role.DATASET) is not None
    tune = launch.on_shunters_runtime() if ours else launch.on_kubeflows_runtime(has_dataset)
    step.main.update({"command": tune.command} | ({"args": tune.args} if tune.args else {}))
    if ours and not single:
        set_env(step.main, [{"name": "PYTHON_EXEC", "value": WORKER}])
    return tune


def _is_single_device(step: StepDraft) -> bool:
    return step.pods_per_job == 1 and 1 in (process_count(step), gpu_count(step.main))


def _topology(step: StepDraft, engine: str, single: bool = False) -> Topology:
    limit = step.main.get("resources", {}).get("limits", {}).get("memory")
    instance, on_gpus = instance_of(step), gpu_count(step.main) > 0
    # A job may run on such an instance and leave its devices alone.
    on_chips = count_of(step.main, NEURON) or count_of(step.main, NEURON_CORE)
    return Topology(
        engine=engine,
        nodes=step.pods_per_job,
        processes_per_node=1 if single else process_count(step) or 1,
        on_gpus=on_gpus,
        memory=int(amount(limit)) if limit else None,
        device=instance.device if instance and (on_gpus or on_chips) else None,
    )


def _writes_function(command: Sequence[str] | None) -> bool:
    """Kubeflow's SDK saves a function in the working directory, which must then be writable."""
    return any("read -r -d '' SCRIPT" in word for word in command or [])


def _size(step: StepDraft, trainer: Trainer, runtime: Runtime) -> None:
    before = deepcopy(step.main)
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
    if is_trainium(runtime):
        choose_cores(step, before, trainer)
    share_efa(step, before, trainer)


def _settings_after(module: str, step: StepDraft) -> list[str]:
    command, args = step.main.get("command", []), step.main.get("args", [])
    if "pretrain=true" in command:
        step.main["command"] = command = [*command, *settings_in_variables(step)]
    words = [*command, *args]
    return words[words.index(module) + 1 :]


def _checked(training: Training) -> Training:
    settings, topology = training.parsed, training.topology
    for key, _, value in (word.partition("=") for word in training.settings):
        if "$(" in value and key in ("objective", "pretrain", "dataset", "model.init"):
            raise InvalidInput(_FIELD, f"{key} decides what is fetched, so it cannot be a variable")
    ENGINES[topology.engine].validate(settings, None)
    if not any(
        "$(" in word and word.startswith(("parallel.", "global_")) for word in training.settings
    ):
        check_devices(settings, topology)
    if settings.dtype == "fp8" and not topology.on_gpus:
        raise InvalidInput(_FIELD, "dtype=fp8 needs a GPU such as the H100; use bf16 or fp32")
    if settings.dtype == "fp8" and topology.device in WITHOUT_FP8:
        raise InvalidInput(_FIELD, f"{topology.device} has no fp8; use dtype=bf16, or p5 nodes")
    return training
