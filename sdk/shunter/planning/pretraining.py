"""What changes in a job's steps when it pre-trains: less is downloaded, and `prepare` streams."""

import json
import re
from collections.abc import Iterator, Sequence

from shunter.api.errors import InvalidInput
from shunter.api.names import CORPUS_PREFIX, FETCH_VARIABLE, Role
from shunter.api.trainjob import Trainer, TrainJob
from shunter.api.uris import HubUri, parse_uri
from shunter.planning.draft import StepDraft, env_value, set_env, step_with_role
from shunter.planning.export import DEFAULT_TOKEN
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.merge import merge_into
from shunter.training.catalogue import known_config
from shunter.training.settings import Settings

_SYNTHETIC = "USE_SYNTHETIC_DATA"
_REFERENCE = re.compile(r"(?<!\$)\$\(")
_YES, _NO = ("true", "1", "yes"), ("false", "0", "no")


def settings_in_variables(trainer: StepDraft) -> Iterator[str]:
    """The three with which benchmark jobs are commonly steered. A job's args outrank them."""
    variables = {entry["name"]: entry for entry in trainer.main.get("env", [])}
    if _SYNTHETIC in variables:
        if (wanted := variables[_SYNTHETIC].get("value", "").lower()) not in (*_YES, *_NO):
            raise InvalidInput(
                "spec.trainer.env", f"{_SYNTHETIC} must be true or false, as a value"
            )
        yield "dataset=synthetic" if wanted in _YES else "dataset=corpus"
    for name in ("DTYPE", "MAX_STEPS"):
        if name in variables and (value := variables[name].get("value", f"$({name})")):
            yield f"{name.lower()}={value}"


def configure_pretraining(job: TrainJob, settings: Settings, steps: Sequence[StepDraft]) -> None:
    dataset, model, prepare = (
        step_with_role(steps, r) for r in (Role.DATASET, Role.MODEL, Role.PREPARE)
    )
    has_data = job.spec.initializer and job.spec.initializer.dataset
    if (
        settings.synthetic
        and has_data
        and not _asks_for_synthetic_data(job.spec.trainer or Trainer())
    ):
        fix = "remove it, or set dataset=corpus"
        raise InvalidInput(
            "spec.initializer.dataset", f"would go unread, as the data is synthetic; {fix}"
        )
    if dataset and prepare:
        if not settings.synthetic:
            _stream_in(prepare, dataset)
        set_env(dataset.main, [{"name": FETCH_VARIABLE, "value": "nothing"}])
    if prepare and settings.tokenizer_path:
        set_env(prepare.main, [DEFAULT_TOKEN])
    if model and settings.from_scratch:
        config = _shipped_config(model) if settings.synthetic else None
        set_env(model.main, [{"name": FETCH_VARIABLE, "value": config or "tokenizer"}])


def _asks_for_synthetic_data(trainer: Trainer) -> bool:
    """As against getting it from the runtime."""
    in_variables = any(variable.name == _SYNTHETIC for variable in trainer.env or [])
    return in_variables or "dataset=synthetic" in (trainer.args or [])


def _stream_in(prepare: StepDraft, dataset: StepDraft) -> None:
    own = dataset.main
    for entry in own.get("env", []):
        renamed = entry | {"name": CORPUS_PREFIX + entry["name"]}
        if "value" in entry:
            renamed["value"] = _REFERENCE.sub(rf"\g<0>{CORPUS_PREFIX}", entry["value"])
        set_env(prepare.main, [renamed])
    for source in own.get("envFrom", []):
        prefixed = source | {"prefix": CORPUS_PREFIX + source.get("prefix", "")}
        prepare.main.setdefault("envFrom", []).append(prefixed)
    merge_into(prepare.main, {"volumeMounts": own.get("volumeMounts", [])})
    merge_into(prepare.pod, {"volumes": dataset.pod.get("volumes", [])})
    if account := dataset.pod.get("serviceAccountName"):
        prepare.pod.setdefault("serviceAccountName", account)


def _shipped_config(model: StepDraft) -> str | None:
    """With it, a benchmark needs neither the Hub nor a token."""
    text = env_value(model.main, STORAGE_URI) or ""
    address = parse_uri(text, "spec.initializer.model.storageUri") if text else None
    if (
        isinstance(address, HubUri)
        and not address.path
        and (config := known_config(address.repository))
    ):
        return json.dumps(config)
    return None
