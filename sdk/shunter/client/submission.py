"""Builds the TrainJob that a call of `train` describes."""

import random
import re
import string
from collections.abc import Callable, Mapping, Sequence
from secrets import token_hex
from typing import Any

from shunter.api.errors import InvalidInput
from shunter.api.model import Manifest, parse
from shunter.api.names import API_VERSION
from shunter.api.runtime import Runtime
from shunter.api.secrecy import is_secret_name, redact_text
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Submission
from shunter.client.builtin import setting_words
from shunter.client.functions import function_command
from shunter.client.inputs import (
    BaseInitializer,
    BuiltinTrainer,
    CustomTrainer,
    CustomTrainerContainer,
    Initializer,
    Trainer,
)
from shunter.client.views import framework_of, runs_training_loop
from shunter.planning.tune_command import TUNE_RUN

Option = Callable[[Manifest], None]
_RESOURCE_NAMES = {"gpu": "nvidia.com/gpu", "storage": "ephemeral-storage"}


def build_submission(
    runtime: Runtime,
    initializer: Initializer | None,
    trainer: Trainer | None,
    options: Sequence[Option],
) -> Submission:
    # Not `random`'s own generator: a training script has often just seeded that.
    name = random.SystemRandom().choice(string.ascii_lowercase) + token_hex(6)[:11]
    spec: Manifest = {"runtimeRef": {"name": runtime.name, "kind": runtime.kind}}
    if trainer:
        spec["trainer"] = _trainer(trainer, runtime, initializer)
    if initializer:
        downloads = vars(initializer).items()
        spec["initializer"] = {kind: _download(source) for kind, source in downloads if source}
    body = {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}
    for option in options:
        if not callable(option):
            raise InvalidInput("options", "must come from shunter.options, such as Name(...)")
        option(body)
    secrets = _move_secrets(body)
    return Submission(parse(TrainJob, body), secrets=secrets)


def _trainer(trainer: Trainer, runtime: Runtime, initializer: Initializer | None) -> Manifest:
    if isinstance(trainer, BuiltinTrainer):
        is_torchtune = framework_of(runtime) == "torchtune"
        if not is_torchtune and not runs_training_loop(runtime):
            problem = f'runtime "{runtime.name}" has no trainer of its own'
            raise InvalidInput("trainer", f'{problem}; use runtime="finetune", or a CustomTrainer')
        return {
            "command": TUNE_RUN if is_torchtune else None,
            "args": setting_words(trainer.config, initializer),
            "numNodes": trainer.config.num_nodes,
            "resourcesPerNode": _resources(trainer.config.resources_per_node),
        }
    if not isinstance(trainer, CustomTrainer | CustomTrainerContainer):
        raise InvalidInput(
            "trainer", "must be a CustomTrainer, CustomTrainerContainer or BuiltinTrainer"
        )
    variables, command = dict(trainer.env or {}), None
    if isinstance(trainer, CustomTrainer):
        if framework_of(runtime) == "torchtune" or runs_training_loop(runtime):
            problem = f'runtime "{runtime.name}" runs its own trainer'
            raise InvalidInput("trainer", f"{problem}; use a BuiltinTrainer, or torch-distributed")
        policy = runtime.spec.ml_policy
        command = function_command(trainer, distributed=bool(policy and policy.torch))
        if trainer.packages_to_install and trainer.pip_index_urls:
            first, *others = trainer.pip_index_urls
            variables |= {"PIP_INDEX_URL": first, "PIP_EXTRA_INDEX_URL": " ".join(others)}
    return {
        "image": trainer.image or None,
        "command": command,
        "env": _env(variables),
        "numNodes": trainer.num_nodes,
        "resourcesPerNode": _resources(trainer.resources_per_node),
    }


def _download(source: BaseInitializer) -> Manifest:
    fields = {key.upper(): value for key, value in vars(source).items() if value}
    if source.ignore_patterns:
        fields["IGNORE_PATTERNS"] = ",".join(source.ignore_patterns)
    return {"storageUri": fields.pop("STORAGE_URI", ""), "env": _env(fields)}


def _env(variables: Mapping[str, object]) -> list[Manifest] | None:
    return [{"name": name, "value": str(value)} for name, value in variables.items()] or None


def _resources(given: Mapping[str, Any] | None) -> Manifest | None:
    quantities = {}
    for key, quantity in (given or {}).items():
        name = key if "/" in key else key.lower()
        quantities[re.sub("^mig-", "nvidia.com/mig-", _RESOURCE_NAMES.get(name, name))] = str(
            quantity
        )
    return {"requests": quantities, "limits": quantities} if quantities else None


def _move_secrets(body: Manifest) -> dict[str, dict[str, str]]:
    """Takes credentials out of the TrainJob, which far more people may read than a Secret."""
    # The suffix keeps it apart from an earlier namesake's, which may not be collected yet.
    secret = f"{body['metadata']['name']}-credentials-{token_hex(3)}"
    keys = {}
    sections = {"trainer": body["spec"].get("trainer", {}), **body["spec"].get("initializer", {})}
    for section, fields in sections.items():
        for variable in fields.get("env") or []:
            value = variable.get("value", "")
            if value and (is_secret_name(variable["name"]) or redact_text(value) != value):
                key = re.sub(r"[^\w.-]", "_", f"{section}.{variable['name']}", flags=re.ASCII)
                keys[key] = variable.pop("value")
                variable["valueFrom"] = {"secretKeyRef": {"name": secret, "key": key}}
    return {secret: keys} if keys else {}
