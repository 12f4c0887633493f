"""Configures the steps around the trainer: the initializers, `prepare` and `exporter`."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from shunter.api import names
from shunter.api.annotations import EXPORT_TO, Annotations, annotation_field
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import INITIALIZER_MODULE, STEPS_MODULE_PREFIX, WORKSPACE, Role
from shunter.api.redaction import SECRET_PREFIX, is_secret_name
from shunter.api.trainjob import Download, Initializer
from shunter.api.uris import FileUri, HubUri, Uri, is_job_uri, parse_model_uri, parse_uri
from shunter.planning.draft import (
    JobDraft,
    StepDraft,
    env_value,
    literal,
    merge_into,
    pvc_of,
    set_env,
    set_values,
)
from shunter.planning.frameworks import FRAMEWORKS
from shunter.training.catalogue import known_config
from shunter.training.settings import ARGS_FIELD, Settings

STORAGE_URI = "STORAGE_URI"
USE_FINETUNE = "remove this, or use a runtime such as finetune"
_ADD_STEP = (
    "use one of Shunter's runtimes, or name the registry of Shunter's images in the annotation "
    "shunter/registry, and leave /workspace free, so that Shunter can add the step"
)
# Kubeflow's users do not know these steps, so they inherit the trainer's configuration.
AUXILIARY_ROLES = (Role.PREPARE, Role.EXPORTER)
_POD_FIELDS = ("serviceAccountName", "imagePullSecrets", "securityContext", "volumes")
_CONTAINER_FIELDS = ("env", "envFrom", "securityContext", "volumeMounts")
_EXPORT_FIELD = annotation_field(EXPORT_TO)
_DEFAULT_TOKEN = {
    "name": "SHUNTER_DEFAULT_HF_TOKEN",
    "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}},
}
_SYNTHETIC = "USE_SYNTHETIC_DATA"
_REFERENCE = re.compile(r"(?<!\$)\$\(")
_YES, _NO = ("true", "1", "yes"), ("false", "0", "no")


def configure_initializers(draft: JobDraft) -> None:
    """Give the initializer steps their URI, environment variables and Secret."""
    wanted = draft.job.spec.initializer or Initializer()
    for kind, role, download in (
        ("dataset", Role.DATASET, wanted.dataset),
        ("model", Role.MODEL, wanted.model),
    ):
        field = f"spec.initializer.{kind}"
        step = draft.step(role)
        if step is None and download:
            problem = f'runtime "{draft.job.spec.runtime_ref.name}" has no {role} step'
            raise InvalidInput(field, f"{problem}; {_ADD_STEP}")
        if step:
            _configure_initializer(step, download or Download(), f"{field}.storageUri")


def _configure_initializer(step: StepDraft, download: Download, field: str) -> None:
    container = step.main
    if download.storage_uri:
        set_values(container, {STORAGE_URI: download.storage_uri})
    set_env(container, (variable.manifest() for variable in download.env or []))
    if download.secret_ref:
        container.setdefault("envFrom", []).append({"secretRef": download.secret_ref.manifest()})

    uri = env_value(container, STORAGE_URI) or ""
    if step.role is Role.MODEL and is_job_uri(uri):
        return
    # Another initializer may know other schemes, but none can serve Kubeflow's cache://.
    if uri.startswith("cache://") or (uri and INITIALIZER_MODULE in container.get("command", [])):
        cluster_uri(uri, field)


def cluster_uri(text: str, field: str) -> Uri:
    """Parse a URI, and refuse a relative path, which a pod cannot resolve."""
    uri = parse_uri(text, field)
    if isinstance(uri, FileUri) and not uri.path.is_absolute():
        problem = "a relative file:// URI works only with --local"
        raise InvalidInput(field, f"{problem}; on a cluster use s3:// or a mounted volume's path")
    return uri


def inherit_from_trainer(step: StepDraft, trainer: StepDraft, settings: Sequence[str]) -> None:
    """Give an auxiliary step the trainer's variables, volumes, identity and settings."""
    inherited = {key: trainer.main[key] for key in _CONTAINER_FIELDS if key in trainer.main}
    reserved = {name for framework in FRAMEWORKS.values() for name in framework.reserved}
    if "env" in inherited:
        inherited["env"] = [entry for entry in inherited["env"] if entry["name"] not in reserved]
    if own_sources := step.main.get("envFrom"):
        inherited["envFrom"] = [*own_sources, *inherited.get("envFrom", [])]
    merge_into(step.main, inherited)
    merge_into(step.pod, {key: trainer.pod[key] for key in _POD_FIELDS if key in trainer.pod})
    if settings:
        step.main["args"] = [*step.main.get("args", []), *settings]


def add_credentials(step: StepDraft, annotations: Annotations) -> None:
    """Give a step the Secret that `shunter/credentials` names, if any."""
    if annotations.credentials:
        secret = {"secretRef": {"name": annotations.credentials}}
        step.main.setdefault("envFrom", []).append(secret | {"prefix": names.CREDENTIALS_PREFIX})


def configure_export(draft: JobDraft) -> None:
    """Tell `prepare` and `exporter` where the results go, and with which credentials."""
    job, annotations = draft.job, draft.annotations
    auxiliary = draft.steps_with(*AUXILIARY_ROLES)
    for step in auxiliary:
        add_credentials(step, annotations)
    if not annotations.export_to:
        return
    if not (exporter := draft.step(Role.EXPORTER)):
        problem = f'runtime "{job.spec.runtime_ref.name}" has no exporter step'
        raise InvalidInput(_EXPORT_FIELD, f"{problem}; {_ADD_STEP}")
    uri = cluster_uri(annotations.export_to, _EXPORT_FIELD)
    if isinstance(uri, HubUri) and "/" not in uri.repository:
        raise InvalidInput(_EXPORT_FIELD, "must name the owner too, as in hf://owner/name")
    variables = {
        names.EXPORT_VARIABLE: literal(annotations.export_to),
        names.JOB_VARIABLE: f"{job.metadata.namespace}/{job.name}",
        names.JOB_UID_VARIABLE: job.metadata.uid,
        names.REPLACE_VARIABLE: "true" if annotations.export_replace else "false",
    }
    for step in auxiliary:
        set_values(step.main, variables)
        if isinstance(uri, HubUri):
            set_env(step.main, [_DEFAULT_TOKEN])
    merge_into(exporter.pod_template, {"metadata": {"labels": {names.EXPORTER_LABEL: "true"}}})


def mark_temporary_export(draft: JobDraft, new_pvcs: Sequence[Manifest]) -> None:
    """Tell `prepare` to refuse an export to a volume that is deleted with the pod or the job.

    Planning cannot refuse it, because in a local run the same path may be a permanent directory.
    """
    exporter = draft.step(Role.EXPORTER)
    uri = draft.annotations.export_to and parse_uri(draft.annotations.export_to, _EXPORT_FIELD)
    if not exporter or not isinstance(uri, FileUri):
        return
    if not (mount := exporter.mount_containing(PurePosixPath(posixpath.normpath(uri.path)))):
        return
    volumes = exporter.volumes
    pvcs = {n: pvc_of(v) for n, v in volumes.items()}
    # The job's own PVC is deleted with the job once its results are exported.
    own = [pvcs[m["name"]] for m in exporter.mounts() if m["mountPath"].rstrip("/") == WORKSPACE]
    temporary = {
        metadata["name"]
        for metadata in (pvc["metadata"] for pvc in new_pvcs)
        if metadata.get("ownerReferences") or metadata["name"] in own
    }
    volume, pvc = volumes[mount["name"]], pvcs[mount["name"]]
    # A volume with no source is an emptyDir.
    if pvc in temporary or volume.keys() <= {"name", "emptyDir", "ephemeral"}:
        for step in draft.steps_with(*AUXILIARY_ROLES):
            set_values(step.main, {names.TEMPORARY_MOUNT_VARIABLE: literal(mount["mountPath"])})


def settings_in_variables(trainer: StepDraft) -> Iterator[str]:
    """Yield the settings for the three variables that benchmark jobs commonly set."""
    variables = {entry["name"]: entry for entry in trainer.main.get("env", [])}
    if _SYNTHETIC in variables:
        if (wanted := variables[_SYNTHETIC].get("value", "").lower()) not in (*_YES, *_NO):
            problem = f"{_SYNTHETIC} must be true or false, and not a reference"
            raise InvalidInput("spec.trainer.env", problem)
        yield "dataset=synthetic" if wanted in _YES else "dataset=corpus"
    for name in ("DTYPE", "MAX_STEPS"):
        if name in variables and (value := variables[name].get("value", f"$({name})")):
            yield f"{name.lower()}={value}"


def configure_pretraining(draft: JobDraft, settings: Settings) -> None:
    """Skip the downloads that pre-training does not need. `prepare` streams the corpus."""
    dataset, model, prepare = map(draft.step, (Role.DATASET, Role.MODEL, Role.PREPARE))
    has_data = draft.job.spec.initializer and draft.job.spec.initializer.dataset
    in_env = any(variable.name == _SYNTHETIC for variable in draft.spec.env or [])
    is_the_jobs_choice = in_env or "dataset=synthetic" in (draft.spec.args or [])
    if settings.synthetic and has_data and not is_the_jobs_choice:
        problem = "is not used with synthetic data; remove it, or set dataset=corpus"
        raise InvalidInput("spec.initializer.dataset", problem)
    if dataset and prepare:
        if not settings.synthetic:
            _stream_in(prepare, dataset)
        set_values(dataset.main, {names.FETCH_VARIABLE: "nothing"})
    if prepare and settings.tokenizer_path:
        set_env(prepare.main, [_DEFAULT_TOKEN])
    if model and settings.from_scratch:
        config = _shipped_config(model) if settings.synthetic else None
        set_values(model.main, {names.FETCH_VARIABLE: config or "tokenizer"})


def configure_chat_template(draft: JobDraft, settings: Settings) -> None:
    """Let `prepare` fetch `tokenizer.chat_template`."""
    if settings.chat_template and (prepare := draft.step(Role.PREPARE)):
        uri = cluster_uri(settings.chat_template, f"{ARGS_FIELD}: tokenizer.chat_template")
        if isinstance(uri, HubUri):
            set_env(prepare.main, [_DEFAULT_TOKEN])


def _stream_in(prepare: StepDraft, dataset: StepDraft) -> None:
    """Give `prepare` the dataset initializer's variables, Secrets, volumes and ServiceAccount."""
    own = dataset.main
    for entry in own.get("env", []):
        renamed = entry | {"name": names.CORPUS_PREFIX + entry["name"]}
        if "value" in entry:
            renamed["value"] = _REFERENCE.sub(rf"\g<0>{names.CORPUS_PREFIX}", entry["value"])
        set_env(prepare.main, [renamed])
    for source in own.get("envFrom", []):
        prefixed = source | {"prefix": names.CORPUS_PREFIX + source.get("prefix", "")}
        prepare.main.setdefault("envFrom", []).append(prefixed)
    merge_into(prepare.main, {"volumeMounts": own.get("volumeMounts", [])})
    merge_into(prepare.pod, {"volumes": dataset.pod.get("volumes", [])})
    if account := dataset.pod.get("serviceAccountName"):
        prepare.pod.setdefault("serviceAccountName", account)


def _shipped_config(model: StepDraft) -> str | None:
    """Return a known model's config.json, so that a benchmark needs no Hub and no token."""
    text = env_value(model.main, STORAGE_URI) or ""
    field = "spec.initializer.model.storageUri"
    uri = parse_model_uri(text, field) if text else None
    if not isinstance(uri, HubUri) or uri.path:
        return None
    return json.dumps(config) if (config := known_config(uri.repository)) else None


def mark_secret_variables(steps: Sequence[StepDraft]) -> None:
    """Tell Shunter's own programs which variables come from a Secret, so that they mask them."""
    for container in (container for step in steps for container in step.containers):
        words = [*container.get("command", []), *container.get("args", [])]
        if any(STEPS_MODULE_PREFIX in word for word in words):
            container.update(with_secret_copies(container))


def with_secret_copies(container: Manifest) -> Manifest:
    """Return the container with each Secret reference repeated under SECRET_PREFIX.

    Planning reads no Secret, so it cannot list the keys of an `envFrom`. References whose names
    already look secret are not repeated.
    """
    variables = (
        entry
        for entry in container.get("env", [])
        if "secretKeyRef" in entry.get("valueFrom", {}) and not is_secret_name(entry["name"])
    )
    sources = (
        source
        for source in container.get("envFrom", [])
        if "secretRef" in source and not is_secret_name(source.get("prefix", "") + "*")
    )
    copies = {
        "env": [entry | {"name": f"{SECRET_PREFIX}{n}"} for n, entry in enumerate(variables)],
        "envFrom": [
            source | {"prefix": f"{SECRET_PREFIX}{n}_"} for n, source in enumerate(sources)
        ],
    }
    return container | {field: [*container[field], *new] for field, new in copies.items() if new}
