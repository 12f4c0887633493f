"""Builds the TrainJob and the Secret for a call of `TrainerClient.train`."""

import ast
import inspect
import random
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from enum import Enum
from pathlib import Path
from secrets import token_hex
from typing import Any

from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import API_VERSION, DATASET_PATH, HOSTFILE, TRAINING_LOOP_MODULE, Role
from shunter.api.redaction import is_secret_name, redact_text
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.api.uris import HubUri, parse_uri
from shunter.backends.base import Submission
from shunter.client.types import (
    BaseInitializer,
    BuiltinTrainer,
    CustomTrainer,
    CustomTrainerContainer,
    Initializer,
    TorchTuneConfig,
    Trainer,
)
from shunter.client.views import framework_of, has_own_trainer, role_container
from shunter.planning.frameworks.torchtune import TUNE_RUN
from shunter.planning.neuron import is_trainium
from shunter.planning.trainer import PRETRAINING

Option = Callable[[Manifest], None]
_RESOURCE_NAMES = {"gpu": "nvidia.com/gpu", "storage": "ephemeral-storage"}
_MPIRUN = ("mpirun", "--hostfile", HOSTFILE)
MAX_BYTES = 120_000  # Linux refuses a longer argument or variable
ARGUMENTS_VARIABLE = "SHUNTER_FUNC_ARGS"


def build_submission(
    runtime: Runtime,
    initializer: Initializer | None,
    trainer: Trainer | None,
    options: Sequence[Option],
) -> Submission:
    # Not the global generator, which a training script has often just seeded.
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
        if not has_own_trainer(runtime):
            problem = f'runtime "{runtime.name}" has no trainer of its own'
            raise InvalidInput("trainer", f'{problem}; use runtime="finetune", or a CustomTrainer')
        return {
            "command": TUNE_RUN if framework_of(runtime) == "torchtune" else None,
            "args": setting_arguments(trainer.config, initializer),
            "numNodes": trainer.config.num_nodes,
            "resourcesPerNode": _resources(trainer.config.resources_per_node),
        }
    if not isinstance(trainer, CustomTrainer | CustomTrainerContainer):
        problem = "must be a CustomTrainer, CustomTrainerContainer or BuiltinTrainer"
        raise InvalidInput("trainer", problem)
    variables, command = dict(trainer.env or {}), None
    if isinstance(trainer, CustomTrainer):
        if has_own_trainer(runtime) and not _fine_tunes_with_the_loop(runtime):
            problem = f'runtime "{runtime.name}" runs its own trainer'
            plain = "trainium-distributed" if is_trainium(runtime) else "torch-distributed"
            raise InvalidInput("trainer", f"{problem}; use a BuiltinTrainer, or {plain}")
        policy = runtime.spec.ml_policy
        command = function_command(trainer, distributed=bool(policy and policy.torch))
        variables |= function_variables(trainer)
        if policy and policy.mpi is not None:  # Kubeflow's sshd gives the ranks no variable
            command = [*_MPIRUN, *(word for name in variables for word in ("-x", name)), *command]
    return {
        "image": trainer.image or None,
        "command": command,
        "env": _env(variables),
        "numNodes": trainer.num_nodes,
        "resourcesPerNode": _resources(trainer.resources_per_node),
    }


def _fine_tunes_with_the_loop(runtime: Runtime) -> bool:
    """Such a runtime fetches whole what a function could use. Pre-training streams its data."""
    command = role_container(runtime, Role.TRAINER).get("command", [])
    return TRAINING_LOOP_MODULE in command and not PRETRAINING.intersection(command)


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
        name = re.sub("^mig-", "nvidia.com/mig-", _RESOURCE_NAMES.get(name, name))
        quantities[name] = str(quantity)
    return {"requests": quantities, "limits": quantities} if quantities else None


def _move_secrets(body: Manifest) -> dict[str, dict[str, str]]:
    """Move credentials from the TrainJob to a Secret, which fewer people may read."""
    # The suffix avoids the Secret of an earlier job of this name, which may still exist.
    secret = f"{body['metadata']['name']}-credentials-{token_hex(3)}"
    keys = {}
    body["spec"] = deepcopy(body["spec"])  # a patch's variables still belong to the caller
    for number, variable in enumerate(env_entries(body["spec"])):
        if _is_secret(variable.get("name", ""), variable.get("value") or ""):
            key = re.sub(r"[^\w.-]", "_", f"{number}.{variable['name']}", flags=re.ASCII)
            keys[key] = variable.pop("value")
            variable["valueFrom"] = {"secretKeyRef": {"name": secret, "key": key}}
    return {secret: keys} if keys else {}


def env_entries(value: Any) -> Iterator[Manifest]:
    """Yield the entries of every `env` list in a manifest."""
    if isinstance(value, dict):
        if isinstance(value.get("env"), list):
            yield from value["env"]
        value = [item for key, item in value.items() if key != "env"]
    for item in value if isinstance(value, list) else []:
        yield from env_entries(item)


def _is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str) or not value:
        return False
    names = re.findall(r"'(\w+)': '", value) if name == ARGUMENTS_VARIABLE else [name]
    return any(map(is_secret_name, names)) or redact_text(value) != value


def setting_arguments(config: TorchTuneConfig, initializer: Initializer | None) -> list[str]:
    values = {key: vars(config)[key] for key in ("dtype", "batch_size", "epochs", "loss")}
    if initializer and initializer.dataset:
        parsed = parse_uri(initializer.dataset.storage_uri, "initializer.dataset.storage_uri")
        if isinstance(parsed, HubUri):
            key = "dataset.data_files" if "." in parsed.path else "dataset.data_dir"
            values[key] = f"{DATASET_PATH}/{parsed.path or '.'}"
    if config.peft_config:
        lora = dict(vars(config.peft_config))
        lora["lora_attn_modules"] = f"[{','.join(lora.pop('lora_attn_modules'))}]"
        values |= {f"model.{key}": value for key, value in lora.items()}
    if config.dataset_preprocess_config:
        values["dataset"] = "torchtune.datasets.instruct_dataset"
        values |= {f"dataset.{k}": v for k, v in vars(config.dataset_preprocess_config).items()}
    return [
        f"{key}={value.value if isinstance(value, Enum) else value}".replace("$", "$$")
        for key, value in values.items()
        if value is not None
    ]


def function_command(trainer: CustomTrainer, *, distributed: bool) -> list[str]:
    """Return the command that runs the function. No shell ever reads its source."""
    launcher = Path(__file__).with_name("function_launcher.py").read_text(encoding="utf-8")
    words = ["python", "-c", launcher, "torch" if distributed else "plain", _script(trainer)]
    # Kubernetes would replace $(NAME), and turns $$ back into $.
    return [word.replace("$", "$$") for word in words]


def function_variables(trainer: CustomTrainer) -> dict[str, str]:
    """Return the arguments and packages as variables, so that credentials can move to a Secret."""
    arguments = trainer.func_args or {}
    try:
        ast.literal_eval(text := repr(arguments))
        inspect.signature(trainer.func).bind(**arguments)
    except (ValueError, SyntaxError):
        fix = "use numbers, strings, booleans, None, and lists or dictionaries of them"
        raise InvalidInput("func_args", f"has a value that cannot be sent; {fix}") from None
    except TypeError as error:
        raise InvalidInput("func_args", f"does not fit the function: {error}") from None
    variables = {ARGUMENTS_VARIABLE: sized(text.replace("$", r"\x24"), "func_args")}
    if trainer.packages_to_install:
        variables["SHUNTER_PACKAGES"] = "\n".join(trainer.packages_to_install)
        if trainer.pip_index_urls:
            first, *others = trainer.pip_index_urls
            variables |= {"PIP_INDEX_URL": first, "PIP_EXTRA_INDEX_URL": " ".join(others)}
    return variables


def _script(trainer: CustomTrainer) -> str:
    name = getattr(trainer.func, "__name__", "")
    try:
        source = inspect.getsource(trainer.func)
    except (OSError, TypeError):
        source = ""
    if not source or not name.isidentifier() or inspect.ismethod(trainer.func):
        raise InvalidInput("func", "must be a function defined with def, in a file or a notebook")
    # Dedenting a nested function would change its multi-line strings.
    block = f"if True:\n{source}" if source[0].isspace() else source
    call = f"{name}(**ast.literal_eval(os.environ[{ARGUMENTS_VARIABLE!r}]))"
    script = f'{block}\n\nif __name__ == "__main__":\n    import ast, os\n    {call}\n'
    return sized(script, "func")


def sized(text: str, field: str) -> str:
    if len(text.encode()) > MAX_BYTES:
        fix = "put large code in an image, and data in a dataset"
        raise InvalidInput(field, f"is over {MAX_BYTES:,} bytes; {fix}")
    return text
