"""Applies `spec.trainer` to the trainer step, and recognizes the engine that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from shunter.api.core import amount
from shunter.api.errors import InvalidInput
from shunter.api.names import DEFAULT_RESOURCES_LABEL, GPUS_VARIABLE, HOME
from shunter.planning import legacy
from shunter.planning.draft import JobDraft, StepDraft, copy_json, env_value, set_env, set_values
from shunter.planning.efa import configure_efa, share_efa
from shunter.planning.elastic import NodeRange, least_nodes, range_field, wanted_nodes
from shunter.planning.frameworks.base import Framework, Launch
from shunter.planning.neuron import choose_cores, configure_neuron, is_trainium
from shunter.planning.resources import (
    count_of,
    gpu_count,
    instance_of,
    match_quota,
    merge_resources,
)
from shunter.planning.steps import settings_in_variables
from shunter.training.engines import ENGINE_MODULES, ENGINES
from shunter.training.hardware import NEURON, NEURON_CORE, WITHOUT_FP8
from shunter.training.objectives import OBJECTIVES
from shunter.training.parallelism import check_devices
from shunter.training.settings import ARGS_FIELD, Settings
from shunter.training.topology import OWN_CODE, Topology

# glibc's caches of small blocks fragment the heap. Training on a CPU then takes a third more
# memory, and is no faster.
TIDY_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
# A runtime whose command has one of these settings is a pre-training runtime.
PRETRAINING = {f"objective={name}" for name, kind in OBJECTIVES.items() if kind.reads_corpus}
PRETRAINING.add("pretrain=true")


@dataclass(frozen=True)
class Training:
    """What the trainer step runs: the engine, its topology and its settings."""

    topology: Topology
    settings: Sequence[str] = ()
    """The checked `key=value` settings. Empty if the job runs its own code."""

    @cached_property
    def parsed(self) -> Settings:
        # Kubernetes fills in $(VARIABLE) later, and `prepare` checks the result.
        known = [word for word in self.settings if "$(" not in word]
        return ENGINES[self.topology.engine].parse_settings(known, ARGS_FIELD)


def configure_trainer(draft: JobDraft, framework: Framework) -> Training:
    """Apply `spec.trainer` and the framework, and return what the step will run."""
    spec, container = draft.spec, draft.trainer.main
    _apply_size(draft, framework)
    match_quota(draft.job, container, accepted=draft.accepted)
    for name in (variable.name for variable in spec.env or []):
        if name in framework.reserved:
            fix = "remove it, and use numNodes or numProcPerNode"
            raise InvalidInput("spec.trainer.env", f"{name} is set by Shunter; {fix}")
    legacy.split_config_argument(container)
    # Each field is replaced on its own: a new command keeps the runtime's args.
    given = {"image": spec.image, "args": spec.args}
    container |= {key: value for key, value in given.items() if value}
    if launch := framework.configure(draft):
        container.pop("args", None)
        container |= {"command": launch.command} | ({"args": launch.args} if launch.args else {})
    elif spec.command:
        container["command"] = spec.command
    if spec.image and container.get("workingDir") == HOME and not _writes_function(spec.command):
        del container["workingDir"]  # the job's own image knows where its code is
    set_env(container, (variable.manifest() for variable in spec.env or []))
    return _find_engine(draft.trainer, framework, launch)


def node_range(draft: JobDraft, training: Training) -> NodeRange | None:
    """None unless the job may go on with fewer nodes."""
    if not (least := least_nodes(draft)) or not (most := wanted_nodes(draft)):
        return None
    topology = training.topology
    if not topology.runs_own_code and not ENGINES[topology.engine].is_shunters_loop:
        problem = f"{topology.engine} does not train alike on any node count"
        raise InvalidInput(range_field(draft), f"{problem}; remove this, or use Shunter's loop")

    def allows(nodes: int) -> bool:
        try:
            if not topology.runs_own_code:
                check_devices(training.parsed, topology.model_copy(update={"nodes": nodes}))
        except InvalidInput:
            return False
        return True

    return NodeRange(least, most, allows)


def configure_devices(draft: JobDraft, topology: Topology) -> None:
    """Add the variables for the trainer's hardware, which auxiliary steps must not inherit."""
    step = draft.trainer
    if is_trainium(draft.runtime):
        configure_neuron(step)
    elif not topology.runs_own_code:
        # With the count, the trainer fails if CUDA does not start, and does not train on the CPU.
        gpus = gpu_count(step.main)
        defaults = {GPUS_VARIABLE: str(gpus)} if gpus else TIDY_HEAP
        set_values(step.main, {k: env_value(step.main, k) or v for k, v in defaults.items()})
    configure_efa(draft.job.name, step, topology)


def _apply_size(draft: JobDraft, framework: Framework) -> None:
    step, spec, runtime = draft.trainer, draft.spec, draft.runtime
    before = {"resources": copy_json(step.main.get("resources", {}))}
    if wanted := spec.resources_per_node:
        if (runtime.metadata.labels or {}).get(DEFAULT_RESOURCES_LABEL) == "true":
            requests = (wanted.limits or {}) | (wanted.requests or {})
            wanted = wanted.model_copy(update={"requests": requests})
        merge_resources(step.main, wanted)
    nodes, size = wanted_nodes(draft), draft.job.status and draft.job.status.size
    if (least := least_nodes(draft)) and nodes and size and size.nodes and size.nodes >= least:
        nodes = min(nodes, size.nodes)
    if nodes is not None:
        framework.set_nodes(draft, nodes)
    if nodes == 0 or not step.pods_per_job:
        raise InvalidInput("spec.trainer.numNodes", "is 0, so nothing would train; use 1 or more")
    if is_trainium(runtime):
        choose_cores(step, before, spec)
    share_efa(step, before, spec)


def _find_engine(step: StepDraft, framework: Framework, launch: Launch | None) -> Training:
    """Recognize the engine that the finished command runs. Nothing else in planning does."""
    processes = (launch and launch.processes_per_node) or framework.processes_per_node(step) or 1
    if launch and launch.engine:
        return Training(_topology(step, launch.engine, processes), launch.settings)
    command, args = step.main.get("command", []), step.main.get("args", [])
    if not (module := next((word for word in [*command, *args] if word in ENGINE_MODULES), None)):
        return Training(_topology(step, OWN_CODE, processes))
    if PRETRAINING.intersection(command):  # these go before the job's args, which override them
        step.main["command"] = command = [*command, *settings_in_variables(step)]
    words = [*command, *args]
    topology = _topology(step, ENGINE_MODULES[module].name, processes)
    return _checked(Training(topology, words[words.index(module) + 1 :]))


def _topology(step: StepDraft, engine: str, processes_per_node: int) -> Topology:
    limit = step.main.get("resources", {}).get("limits", {}).get("memory")
    instance, on_gpus = instance_of(step), gpu_count(step.main) > 0
    # A job may run on such an instance without using its devices.
    on_chips = count_of(step.main, NEURON) or count_of(step.main, NEURON_CORE)
    return Topology(
        engine=engine,
        nodes=step.pods_per_job,
        processes_per_node=processes_per_node,
        on_gpus=on_gpus,
        memory=int(amount(limit)) if limit else None,
        device=instance.device if instance and (on_gpus or on_chips) else None,
    )


def _writes_function(command: Sequence[str] | None) -> bool:
    """True for a command of Kubeflow's SDK, which writes a script to the working directory."""
    return any("read -r -d '' SCRIPT" in word for word in command or [])


def _checked(training: Training) -> Training:
    settings, topology = training.parsed, training.topology
    for key, _, value in (word.partition("=") for word in training.settings):
        if "$(" in value and key in ("objective", "pretrain", "dataset", "model.init"):
            problem = f"{key} decides what is fetched, so it cannot be a variable"
            raise InvalidInput(ARGS_FIELD, problem)
    ENGINES[topology.engine].validate(settings, None)
    if not any("$(" in s and s.startswith(("parallel.", "global_")) for s in training.settings):
        check_devices(settings, topology)
    if settings.dtype == "fp8" and not topology.on_gpus:
        raise InvalidInput(ARGS_FIELD, "dtype=fp8 needs a GPU such as the H100; use bf16 or fp32")
    if settings.dtype == "fp8" and topology.device in WITHOUT_FP8:
        raise InvalidInput(ARGS_FIELD, f"{topology.device} has no fp8; use dtype=bf16, or p5 nodes")
    return training
