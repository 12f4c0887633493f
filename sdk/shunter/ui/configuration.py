"""A job's effective configuration, with the runtime's and Shunter's defaults filled in."""

from shunter.api.annotations import RESUME_FROM
from shunter.api.base import Manifest
from shunter.api.names import Role
from shunter.api.redaction import redact
from shunter.api.runtime import Runtime
from shunter.backends.base import Backend, StoredJob
from shunter.client.submission import env_entries
from shunter.planning.draft import env_value
from shunter.planning.plan import Plan, job_annotations
from shunter.planning.steps import STORAGE_URI
from shunter.planning.trainer import Training
from shunter.training.engines.torchtune import TorchtuneSpec
from shunter.training.memory import DEFAULT_MAX_LENGTH, dtype_of
from shunter.training.settings import Settings
from shunter.ui.sanitize import secrets_of, shown

_INITIALIZERS = {"model": Role.MODEL, "dataset": Role.DATASET}
_ADAPTER_KEYS = ("model.lora_", "model.apply_lora_", "model.quantize_base", "model.use_dora")


def configuration(
    backend: Backend, job: StoredJob, planned: Plan | None, runtime: Runtime | None
) -> dict[str, dict[str, str]]:
    """Return names and values by group, leaving out those that are not set."""
    spec = job.body["spec"]
    general: Manifest = {"runtime": spec["runtimeRef"]["name"]}
    secrets = secrets_of(job, runtime)  # redact before splitting: a secret may contain "="
    trainer = planned.step(Role.TRAINER) if planned else None
    if planned and planned.training and runtime and trainer:
        topology, container = planned.training.topology, shown(trainer.main, secrets)
        for kind, role in _INITIALIZERS.items():
            general[kind] = (step := planned.step(role)) and env_value(step.main, STORAGE_URI)
        general[RESUME_FROM] = job_annotations(planned.job, runtime).resume_from
        sizes: Manifest = {
            "nodes": topology.nodes,
            "processes per node": planned.processes_per_node,
            "device": topology.device,
        }
        resources = container.get("resources", {})
        settings = _settings(backend, planned.training, container)
        # Leave out the variables that Shunter adds, which differ for every job.
        written = {entry["name"] for entry in env_entries([spec, runtime.manifest()])}
        variables = [entry for entry in container.get("env", []) if entry["name"] in written]
    else:  # the runtime is gone, or the job is invalid
        container = shown(spec.get("trainer", {}), secrets)
        for kind, download in spec.get("initializer", {}).items():
            general[kind] = download.get("storageUri")
        sizes = {"nodes": container.get("numNodes")}
        resources, variables = container.get("resourcesPerNode", {}), container.get("env", [])
        settings = _arguments(container)
    environment = _environment(variables)
    for kind, download in spec.get("initializer", {}).items():
        own = _environment(download.get("env", []))
        environment |= {f"{name} ({kind})": text for name, text in own.items()}
    groups = {
        "Job": general | {"image": container.get("image")},
        "Resources": sizes | _quantities(resources),
        "Settings": settings,
        "Environment": environment,
    }
    return {
        group: {name: _text(value) for name, value in values.items() if value not in (None, [], {})}
        for group, values in groups.items()
    }


def _settings(backend: Backend, training: Training, container: Manifest) -> Manifest:
    topology = training.topology
    if topology.runs_own_code:
        return _arguments(container)
    settings, written = training.parsed, _pairs(list(training.settings))
    if topology.engine == TorchtuneSpec.name:
        # Shunter's defaults do not apply: torchtune's config sets the rest.
        command = container["command"]
        config = command[command.index("--config") + 1]
        return {"method": settings.method, "config": config} | written | settings.given
    variable = {key: value for key, value in written.items() if "$(" in value}
    return _with_defaults(settings, backend.has_accelerators(topology)) | variable


def _with_defaults(settings: Settings, accelerated: bool) -> Manifest:
    values = settings.model_dump(by_alias=True)
    derived = {
        "epochs": None if settings.max_steps else 1,
        "dtype": dtype_of(settings, accelerated),
        "optimizer.lr": settings.learning_rate,
        "lr_scheduler.num_warmup_steps": "3% of the steps",
        "tokenizer.max_seq_len": DEFAULT_MAX_LENGTH,
        "run_val_every_n_steps": "each epoch" if settings.held_out else None,
        "save_every_n_seconds": "by the cost of a save",
        "model.lora_alpha": 2 * settings.lora_rank,
        "model.init": "random" if settings.reads_corpus else None,
        "dataset.max_tokens": "what max_steps reads once" if settings.reads_corpus else None,
        "dataset.source": "by file extension",
        "dataset.skip_unanswered": None if settings.reads_corpus else "true only for hf://",
    }
    values |= {key: value for key, value in derived.items() if values[key] is None}
    if settings.save_every_n_steps:
        del values["save_every_n_seconds"]
    if settings.lora_target_modules:
        del values["model.lora_attn_modules"], values["model.apply_lora_to_mlp"]
    if not settings.exports_gguf:
        del values["export.gguf_type"]
    if not settings.uses_lora:
        values = {key: value for key, value in values.items() if not key.startswith(_ADAPTER_KEYS)}
    return {"method": settings.method} | values


def _arguments(container: Manifest) -> Manifest:
    """Return the arguments of a user's own program, whose defaults are unknown."""
    args = container.get("args", [])
    others = " ".join(word for word in args if "=" not in word)
    command = " ".join(container.get("command", []))
    return {"command": command or None, "arguments": others or None} | _pairs(args)


def _pairs(words: list[str]) -> dict[str, str]:
    return {key: value for key, equals, value in (w.partition("=") for w in words) if equals}


def _quantities(resources: Manifest) -> Manifest:
    limits = resources.get("limits", {})
    sides = {"request": limits | resources.get("requests", {}), "limit": limits}
    names = sorted(sides["request"])
    return {f"{name} {side}": values.get(name) for name in names for side, values in sides.items()}


def _environment(variables: list[Manifest]) -> dict[str, str]:
    return {entry["name"]: _variable(entry) for entry in redact(variables)}


def _variable(entry: Manifest) -> str:
    match entry.get("valueFrom"):
        case {"secretKeyRef": {"name": name, "key": key}}:
            return f"key {key} of Secret {name}"
        case {"configMapKeyRef": {"name": name, "key": key}}:
            return f"key {key} of ConfigMap {name}"
        case {"fieldRef": {"fieldPath": field}} | {"resourceFieldRef": {"resource": field}}:
            return f"the pod's {field}"
    return str(entry.get("value", ""))


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {item}" for key, item in value.items()) + "}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)
