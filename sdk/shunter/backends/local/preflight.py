"""Adapts a job to this machine, and checks that it can run here before anything starts."""

import importlib.util
import math
import os
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from itertools import filterfalse
from pathlib import Path
from uuid import uuid4

from shunter.api import names
from shunter.api.annotations import CHECKPOINTS_TO, EXPORT_TO, RESUME_FROM
from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.runtime import Runtime
from shunter.api.status import timestamp
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Submission
from shunter.backends.local.programs import command_of, gpus_per_node
from shunter.planning.draft import merge_into
from shunter.planning.neuron import without_launcher
from shunter.planning.plan import Plan, preview
from shunter.planning.resources import gpu_count, requested
from shunter.training.catalogue import shipped_names
from shunter.training.engines import ENGINES
from shunter.training.engines.torchtune import TorchtuneSpec

MAX_PODS = 64
_URI_SETTINGS = ("tokenizer.path", "tokenizer.chat_template")
CHAT_MODULE, EVAL_MODULE = "shunter_steps.chat", "shunter_steps.evaluate"
# What a job uses, with the extra and the modules that this needs.
_LIBRARIES = {
    "tune": ("torchtune", ["torchtune", "torchao"]),
    names.PREPARE_MODULE: ("train", ["torch", "transformers", "accelerate", "tensorboard"]),
    "torchrun": ("train", ["torch"]),
    names.INITIALIZER_MODULE: ("initializer", ["tenacity"]),
    "hf://": ("initializer", ["huggingface_hub"]),
    "s3://": ("initializer", ["botocore"]),
    "method=qlora": ("train", ["bitsandbytes"]),
    "method=qdora": ("train", ["bitsandbytes"]),
    "format=gguf": ("train", ["gguf"]),
    "reward=json_schema": ("train", ["jsonschema"]),
    "--tasks": ("eval", ["lm_eval"]),
    CHAT_MODULE: ("train", ["peft"]),
}


def local_plan(submission: Submission, runtime: Runtime) -> Plan:
    """Plan a new run, with the UID and creation time that an API server would give it."""
    body = with_absolute_uris(submission.job, submission.directory).manifest()
    body.pop("status", None)
    body["metadata"] |= {"uid": str(uuid4()), "creationTimestamp": timestamp(datetime.now(UTC))}
    plan = preview(parse(TrainJob, body), runtime)
    if (job := _with_local_gpus(plan)) is not plan.job:
        plan = preview(job, runtime)
    check_runs_here(plan)
    return plan


def with_absolute_uris(job: TrainJob, directory: Path) -> TrainJob:
    body = job.manifest()
    places = [(download, "storageUri") for download in body["spec"].get("initializer", {}).values()]
    annotations = body["metadata"].get("annotations", {})
    places += [(annotations, key) for key in (EXPORT_TO, CHECKPOINTS_TO, RESUME_FROM)]
    for fields, key in places:
        if key in fields:
            fields[key] = absolute_uri(fields[key], directory)
    if (trainer := body["spec"].get("trainer", {})).get("args"):
        trainer["args"] = with_absolute_settings(trainer["args"], directory)
    return parse(TrainJob, body)


def with_absolute_settings(entries: Iterable[str], directory: Path) -> list[str]:
    """Resolve the settings that hold a `file://` URI."""
    parts = (entry.partition("=") for entry in entries)
    return [
        key + equals + (absolute_uri(value, directory) if key.strip() in _URI_SETTINGS else value)
        for key, equals, value in parts
    ]


def absolute_uri(uri: str, directory: Path) -> str:
    """Resolve `file://./x` against `directory`, and `file://~/x` against the home directory."""
    scheme, _, path = uri.strip().partition("://")
    if scheme.lower() == "file" and path:
        return f"file://{directory / os.path.expanduser(path)}"  # noqa: PTH111
    return uri


def _with_local_gpus(plan: Plan) -> TrainJob:
    """Fit the job to a machine with fewer GPUs than it requests.

    torchtune's command depends on the devices, and a sharded model needs a process for each shard.
    """
    trainer, training = plan.step(names.Role.TRAINER), plan.training
    if not trainer or not training or training.topology.runs_own_code:
        return plan.job
    if (here := gpus_per_node(nodes := training.topology.nodes)) >= gpu_count(trainer.main):
        return plan.job
    body = plan.job.manifest()
    wanted = body["spec"].setdefault("trainer", {})
    if training.topology.engine == TorchtuneSpec.name:
        resources = requested(trainer.main["resources"])
        gpus = {name: here for name in resources if "gpu" in name.lower()}
        merge_into(wanted, {"resourcesPerNode": {"requests": gpus, "limits": gpus}})
        if here or not isinstance(wanted.get("numProcPerNode"), int):
            wanted["numProcPerNode"] = here or 1
    elif (parts := training.parsed.process_multiple) > 1:
        wanted["numProcPerNode"] = parts // math.gcd(parts, nodes)
    return parse(TrainJob, body)


def check_inputs_survive(job: TrainJob, replaced_run: Path) -> None:
    inputs = {
        f"spec.initializer.{kind}.storageUri": download.get("storageUri", "")
        for kind, download in job.spec.manifest().get("initializer", {}).items()
    }
    inputs[RESUME_FROM] = (job.metadata.annotations or {}).get(RESUME_FROM, "")
    for field, uri in inputs.items():
        scheme, _, path = uri.partition("://")
        if scheme == "file" and Path(path).resolve().is_relative_to(replaced_run.resolve()):
            problem = "is inside the earlier run, which --replace would delete or move"
            raise InvalidInput(field, f"{problem}; rename this job")


def check_runs_here(plan: Plan) -> None:
    if plan.job.spec.managed_by != names.CONTROLLER:
        raise InvalidInput("spec.managedBy", "hands the job to a cluster; remove it to run here")
    if plan.ssh_secret:
        problem = "is an MPI runtime, whose launcher needs pods to log in to"
        raise InvalidInput(
            "spec.runtimeRef.name", f"{problem}; use a cluster, or torch-distributed"
        )
    _check_vendor_libraries(plan)
    words = set()
    for step in plan.steps:
        if sum(job["spec"]["parallelism"] for job in step.jobs) > MAX_PODS:
            problem = f'step "{step.name}" has over {MAX_PODS} pods, too many for one machine'
            raise InvalidInput("spec.trainer.numNodes", f"{problem}; lower it")
        for pod in (job["spec"]["template"]["spec"] for job in step.jobs[:1]):
            for container in [*pod.get("initContainers", []), *pod["containers"]]:
                words.update(_uses(container))
    if plan.training and names.TRAINING_LOOP_MODULE in words:
        words.add(f"method={plan.training.parsed.method}")
        words.update(f"reward={name}" for name in getattr(plan.training.parsed, "rewards", ()))
    if plan.training and plan.has_checkpoints:
        words.update(f"format={name}" for name in plan.training.parsed.export_formats)
    check_libraries(words)


def _uses(container: Manifest) -> list[str]:
    """The words of a container's command and, in Shunter's own steps, the schemes of its URIs."""
    words = command_of(container)
    if not any(word.startswith("shunter_steps.") for word in words):
        return words
    values = [entry.get("value", "") for entry in container.get("env", [])]
    return [*words, *re.findall(r"\b\w+://", " ".join([*words, *values]).lower())]


def _check_vendor_libraries(plan: Plan) -> None:
    if not (trainer := plan.step(names.Role.TRAINER)) or not plan.training:
        return
    runtime, command = plan.job.spec.runtime_ref.name, trainer.main.get("command", [])
    engine = ENGINES.get(plan.training.topology.engine)
    if libraries := list(engine.requirements if engine else ()):
        twin = f"pretrain-{runtime.partition('-')[2]}"
        other = f"{twin}, or pretrain for a CPU" if twin in shipped_names() else "pretrain"
    else:
        libraries = ["torch_xla"] if without_launcher(command) != command else []
        other = "torch-distributed"
    if missing := ", ".join(filterfalse(_is_installed, libraries)):
        problem = f'"{runtime}" needs {missing}, which this Python environment lacks'
        raise InvalidInput("spec.runtimeRef.name", f"{problem}; to run here, use {other}")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def check_libraries(words: Collection[str]) -> None:
    for word, (extra, libraries) in _LIBRARIES.items():
        if word in words and (missing := ", ".join(filterfalse(_is_installed, libraries))):
            problem = f"this runs in the current Python environment, which lacks {missing}"
            fix = f'install Shunter with its extra, as in pip install ".[{extra}]"'
            raise InvalidInput("", f"{problem}; {fix}")
