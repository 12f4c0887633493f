"""Converts stored runtimes, jobs and events to the SDK's types."""

from datetime import datetime

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.runtime import ReplicatedJob, Runtime
from shunter.backends.base import Backend, StoredJob
from shunter.backends.logs import newest_pods
from shunter.client import types
from shunter.planning.draft import env_value, role_of
from shunter.planning.elastic import elastic_policy
from shunter.planning.frameworks.torchtune import TUNE_RUN
from shunter.planning.steps import STORAGE_URI
from shunter.training.engines import ENGINE_MODULES

_DEVICES = ("nvidia.com/", "amd.com/", "aws.amazon.com/neuron", "google.com/tpu", "cpu")


def _role_step(runtime: Runtime | None, role: names.Role) -> ReplicatedJob | None:
    jobs = runtime.spec.template.spec.replicated_jobs if runtime else []
    return next((job for job in jobs if role_of(job) is role), None)


def role_container(runtime: Runtime, role: names.Role) -> Manifest:
    """Return the main container of the step with that role, or nothing if there is none."""
    step = _role_step(runtime, role)
    containers = step.template.spec.template.spec.containers if step else []
    return next((c.manifest() for c in containers if c.name == role.container), {})


def framework_of(runtime: Runtime) -> str:
    """Return the runtime's framework, inferred if it has no label, as Kubeflow's early ones do."""
    if label := (runtime.metadata.labels or {}).get(names.FRAMEWORK_LABEL):
        return label
    if role_container(runtime, names.Role.TRAINER).get("command", [])[:2] == TUNE_RUN:
        return "torchtune"
    return "torch" if runtime.spec.ml_policy and runtime.spec.ml_policy.torch else "plain"


def has_own_trainer(runtime: Runtime) -> bool:
    command = role_container(runtime, names.Role.TRAINER).get("command", [])
    return framework_of(runtime) == "torchtune" or any(word in ENGINE_MODULES for word in command)


def _most_nodes(runtime: Runtime) -> int:
    try:
        return elastic_policy(runtime).max_nodes or 1
    except InvalidInput:  # a job on this runtime is told
        return 1


def runtime_view(runtime: Runtime) -> types.Runtime:
    container = role_container(runtime, names.Role.TRAINER)
    policy, step = runtime.spec.ml_policy, _role_step(runtime, names.Role.TRAINER)
    nodes = (
        policy.num_nodes if policy else step and step.template.spec.parallelism
    ) or _most_nodes(runtime)
    device, count = _device(container.get("resources", {}))
    kind = "BuiltinTrainer" if has_own_trainer(runtime) else "CustomTrainer"
    trainer = types.RuntimeTrainer(
        trainer_type=types.TrainerType(kind),
        framework=framework_of(runtime),
        image=container.get("image", ""),
        num_nodes=nodes,
        device=device,
        device_count=str(int(count) * nodes) if count.isdecimal() else count,
    )
    model = env_value(role_container(runtime, names.Role.MODEL), STORAGE_URI)
    return types.Runtime(runtime.name, trainer, types.RuntimeKind(runtime.kind), model)


def job_view(backend: Backend, job: StoredJob) -> types.TrainJob:
    stored, reference, status = backend.runtime_of(job), job.runtime_ref, job.status
    named = types.Runtime(reference.name, None, types.RuntimeKind(reference.kind))
    runtime = runtime_view(stored) if stored else named
    nodes = job.body["spec"].get("trainer", {}).get("numNodes")
    nodes = (status.size and status.size.nodes) or nodes
    nodes = nodes or (runtime.trainer.num_nodes if runtime.trainer else 1)
    pods = newest_pods(backend, job)
    steps = [
        types.Step(label, pod.state.phase, pod.state.name, *_device(pod.resources))
        for label, pod in pods.items()
    ]
    trainer = _role_step(stored, names.Role.TRAINER)
    nodes_up = sum(
        pod.state.step in (trainer and trainer.name, names.WORKER_STEP)
        and pod.state.phase in ("Running", "Succeeded")
        and not pod.state.terminating
        for pod in pods.values()
    )
    running = nodes_up >= nodes and not status.conditions
    return types.TrainJob(
        name=job.name,
        runtime=runtime,
        steps=steps,
        num_nodes=nodes,
        creation_timestamp=datetime.fromisoformat(job.created),
        status=status.ending.type if status.ending else "Running" if running else "Created",
        phase=job.phase,
        reason=status.reason,
        message=status.message,
        results=volume.results if (volume := backend.volume(job)) else None,
    )


def event_view(event: Manifest) -> types.Event:
    time = event.get("firstTimestamp") or event.get("eventTime")
    return types.Event(
        involved_object_kind=event["involvedObject"]["kind"],
        involved_object_name=event["involvedObject"]["name"],
        message=event.get("message", ""),
        reason=event.get("reason", ""),
        event_time=datetime.fromisoformat(time or event["metadata"]["creationTimestamp"]),
    )


def _device(resources: Manifest) -> tuple[str, str]:
    limits = resources.get("limits", {})
    name = next((name for prefix in _DEVICES for name in limits if name.startswith(prefix)), None)
    return (name.rpartition("/")[2], str(limits[name])) if name else (types.UNKNOWN, types.UNKNOWN)
