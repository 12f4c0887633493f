"""`prepare` and `exporter`. Kubeflow's users do not know them, so they follow the trainer."""

from collections.abc import Sequence

from shunter.api.base import Manifest
from shunter.api.names import Role
from shunter.planning.draft import StepDraft
from shunter.planning.merge import merge_into
from shunter.planning.torch_policy import RESERVED

COMPANIONS = (Role.PREPARE, Role.EXPORTER)
_POD_FIELDS = ("serviceAccountName", "imagePullSecrets", "securityContext", "volumes")
_CONTAINER_FIELDS = ("env", "envFrom", "securityContext", "volumeMounts")


def follow_trainer(step: StepDraft, trainer: StepDraft, settings: Sequence[str]) -> None:
    inherited = _pick(trainer.main, _CONTAINER_FIELDS)
    if "env" in inherited:
        inherited["env"] = [entry for entry in inherited["env"] if entry["name"] not in RESERVED]
    if own_sources := step.main.get("envFrom"):
        inherited["envFrom"] = [*own_sources, *inherited.get("envFrom", [])]
    merge_into(step.main, inherited)
    merge_into(step.pod, _pick(trainer.pod, _POD_FIELDS))
    if settings:
        step.main["args"] = [*step.main.get("args", []), *settings]


def _pick(source: Manifest, fields: Sequence[str]) -> Manifest:
    return {field: source[field] for field in fields if field in source}
