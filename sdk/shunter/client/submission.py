"""Builds the TrainJob that a call of `train` describes."""

import random
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from secrets import token_hex
from typing import Any

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import API_VERSION
from shunter.api.redaction import is_secret_name, redact_text
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Submission
from shunter.client.builtin import setting_words
from shunter.client.functions import ARGUMENTS_VARIABLE, function_command, function_variables
from shunter.client.inputs import (
    BaseInitializer,
    BuiltinTrainer,
    CustomTrainer,
    CustomTrainerContainer,
    Initializer,
    Trainer,
)
from shunter.client.views import framework_of, runs_training_loop
from shunter.planning.neuron import is_trainium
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
    program = _program(spec)
    for option in options:
        if not callable(option):
            raise InvalidInput("options", "must come from shunter.options, such as Name(...)")
        option(body)
    if isinstance(trainer, CustomTrainer) and _program(spec) != program:
        raise InvalidInput("options", "cannot set a function's command or args; use func_args")
    secrets = _move_secrets(body)
    return Submission(parse(TrainJob, body), secrets=secrets)


def _program(spec: Manifest) -> list[object]:
    return [spec.get("trainer", {}).get(field) for field in ("command", "args")]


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
            plain = "trainium-distributed" if is_trainium(runtime) else "torch-distributed"
            raise InvalidInput("trainer", f"{problem}; use a BuiltinTrainer, or {plain}")
        policy = runtime.spec.ml_policy
        command = function_command(trainer, distributed=bool(policy and policy.torch))
        variables |= function_variables(trainer)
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
    body["spec"] = deepcopy(body["spec"])  # a patch's variables are still the caller's own
    for number, variable in enumerate(_variables(body["spec"])):
        if _holds_secret(variable.get("name", ""), variable.get("value") or ""):
            key = re.sub(r"[^\w.-]", "_", f"{number}.{variable['name']}", flags=re.ASCII)
            keys[key] = variable.pop("value")
            variable["valueFrom"] = {"secretKeyRef": {"name": secret, "key": key}}
    return {secret: keys} if keys else {}


def _variables(value: Any) -> Iterator[Manifest]:
    if isinstance(value, dict):
        if isinstance(value.get("env"), list):
            yield from value["env"]
        value = [item for key, item in value.items() if key != "env"]
    for item in value if isinstance(value, list) else []:
        yield from _variables(item)


def _holds_secret(name: str, value: object) -> bool:
    if not isinstance(value, str) or not value:
        return False
    names = re.findall(r"'(\w+)': '", value) if name == ARGUMENTS_VARIABLE else [name]
    return any(map(is_secret_name, names)) or redact_text(value) != value
