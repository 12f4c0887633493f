"""Refuses a `shunter/` annotation that would have no effect on its job.

A runtime's annotations are defaults for all its jobs, so they apply only where they can.
"""

from collections.abc import Iterator, Sequence

from shunter.api.annotations import KEYS, Annotations, annotation_field, read_annotations
from shunter.api.base import Manifest
from shunter.api.core import amount
from shunter.api.errors import InvalidInput
from shunter.api.names import Role
from shunter.api.runtime import Runtime
from shunter.api.status import ClaimChoice
from shunter.api.trainjob import TrainJob
from shunter.planning.companions import COMPANIONS
from shunter.planning.draft import StepDraft
from shunter.planning.neuron import is_trainium
from shunter.planning.storage import KnownClaim
from shunter.training.topology import OWN_CODE

_OTHER_RUNTIME = "remove this, or use a runtime such as finetune"


def check_annotations(
    job: TrainJob, runtime: Runtime, steps: Sequence[StepDraft], engine: str
) -> None:
    own, roles = read_annotations(job.metadata.annotations or {}), {step.role for step in steps}
    named = f'runtime "{runtime.name}"'
    if own.max_restarts is not None and runtime.spec.template.spec.failure_policy:
        fix = "remove this, or set maxRestarts there"
        raise _refusal("max_restarts", f"{named} has a failurePolicy, which decides", fix)
    if own.export_replace and Role.EXPORTER not in roles:
        raise _refusal("export_replace", f"{named} has no exporter step", _OTHER_RUNTIME)
    if own.credentials and roles.isdisjoint(COMPANIONS):
        fix = "remove this, and give your code the Secret in spec.trainer.env"
        raise _refusal("credentials", f"{named} neither exports nor mirrors", fix)
    # `shunter resume` names the earlier job's PVC, and passes that job's annotations on.
    if own.claim and own.keep_claim is False and not own.resume_from:
        problem = "a PVC that shunter/claim names is not deleted with the job"
        raise _refusal("keep_claim", problem, "remove this")
    # Around a job's own command, Trainium's launcher awaits the nodes and mirrors what it compiles.
    if engine != OWN_CODE or is_trainium(runtime):
        return
    if own.stall_timeout:
        fix = "remove this, or set spec.activeDeadlineSeconds"
        raise _refusal("stall_timeout", "only Shunter's engines are watched for stalls", fix)
    for name in ("checkpoints_to", "resume_from"):
        if getattr(own, name):
            problem = "Shunter keeps no checkpoints for a command that is not one of its engines"
            raise _refusal(name, problem, _OTHER_RUNTIME)


def check_storage_annotations(
    job: TrainJob, choice: ClaimChoice | None, existing: KnownClaim | None, *, started: bool
) -> None:
    """`existing` is the chosen PVC, unless it is yet to be created."""
    own = read_annotations(job.metadata.annotations or {})
    if not choice:
        if asked := own.storage_requests:
            if started:
                raise _refusal(asked[0], "the job has started without a PVC", "create it anew")
            problem = "the runtime has no trainer, or that has another volume at /workspace"
            raise _refusal(asked[0], problem, "remove this, or that volume")
        return
    if own.claim and own.claim != choice.name:
        raise _refusal("claim", f'the job has started on PVC "{choice.name}"', "create it anew")
    if existing and existing.spec:
        _check_existing(own, choice.name, existing.spec)


def _check_existing(own: Annotations, name: str, spec: Manifest) -> None:
    uses = f'the job uses the existing PVC "{name}"'
    other = "name another PVC in shunter/claim"
    if own.storage_class not in (None, given := spec.get("storageClassName", "")):
        raise _refusal("storage_class", f'{uses}, of class "{given}"', f"remove this, or {other}")
    size = spec.get("resources", {}).get("requests", {}).get("storage")
    if own.storage_size and size and amount(own.storage_size) > amount(size):
        fix = f"raise that PVC's spec.resources.requests.storage, remove this, or {other}"
        raise _refusal("storage_size", f"{uses}, of {size}", fix)


def misplaced_annotations(job: TrainJob, runtime: Runtime) -> Iterator[InvalidInput]:
    """Kubeflow has other places for annotations, which lead to a JobSet or a pod."""
    places = {
        "metadata.labels": {"labels": job.metadata.labels or {}},
        "spec": job.spec.manifest(),
        f'runtime "{runtime.name}" spec': runtime.spec.manifest(),
    }
    for field, place in places.items():
        for key in _keys_in(place):
            yield InvalidInput(field, f"{key} does nothing here; move it to metadata.annotations")


def _keys_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for field in ("labels", "annotations"):
            if isinstance(marks := value.get(field), dict):
                yield from (key for key in KEYS if key in marks)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            yield from _keys_in(item)


def _refusal(name: str, problem: str, fix: str) -> InvalidInput:
    key = Annotations.model_fields[name].alias
    return InvalidInput(annotation_field(str(key)), f"{problem}; {fix}")
