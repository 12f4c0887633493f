"""Gives the initializer steps their address, variables and Secret."""

from collections.abc import Sequence

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.names import INITIALIZER_MODULE, Role
from shunter.api.trainjob import Download, Initializer, TrainJob
from shunter.api.uris import FileUri, parse_uri
from shunter.planning.draft import StepDraft, env_value, set_env, step_with_role

STORAGE_URI = "STORAGE_URI"


def configure_initializers(job: TrainJob, steps: Sequence[StepDraft]) -> None:
    wanted = job.spec.initializer or Initializer()
    for kind, role, download in (
        ("dataset", Role.DATASET, wanted.dataset),
        ("model", Role.MODEL, wanted.model),
    ):
        field = f"spec.initializer.{kind}"
        step = step_with_role(steps, role)
        if step is None and download:
            problem = f'runtime "{job.spec.runtime_ref.name}" has no {role} step'
            raise InvalidInput(field, f"{problem}; remove this, or use a runtime such as finetune")
        if step:
            _configure(step, download or Download(), f"{field}.storageUri")


def _configure(step: StepDraft, download: Download, field: str) -> None:
    container = step.main
    if download.storage_uri:
        set_env(container, [{"name": STORAGE_URI, "value": download.storage_uri}])
    set_env(container, (variable.manifest() for variable in download.env or []))
    if download.secret_ref:
        container.setdefault("envFrom", []).append({"secretRef": download.secret_ref.manifest()})

    address = env_value(container, STORAGE_URI) or ""
    if address.startswith("cache://"):
        raise Unsupported(field, "cache:// is not supported; use hf://, s3:// or file://")
    # Someone else's initializer may know other schemes.
    if address and INITIALIZER_MODULE in container.get("command", []):
        parsed = parse_uri(address, field)
        if isinstance(parsed, FileUri) and not parsed.path.is_absolute():
            raise InvalidInput(
                field,
                "a relative file:// address works only with --local; on a cluster use s3://, "
                "hf:// or the absolute path of a mounted volume",
            )
