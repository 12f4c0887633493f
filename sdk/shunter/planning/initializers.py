"""Gives the initializer steps their address, variables and Secret."""

from shunter.api.errors import InvalidInput
from shunter.api.names import INITIALIZER_MODULE, Role
from shunter.api.trainjob import Download, Initializer
from shunter.api.uris import FileUri, Uri, parse_uri
from shunter.planning.draft import JobDraft, StepDraft, env_value, set_env, set_values

STORAGE_URI = "STORAGE_URI"
USE_FINETUNE = "remove this, or use a runtime such as finetune"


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
            raise InvalidInput(field, f"{problem}; {USE_FINETUNE}")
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
